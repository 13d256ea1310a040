"""Kernels and their plain twins. This package knows tensors only."""
