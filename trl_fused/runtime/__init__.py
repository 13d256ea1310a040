"""Runs a model on a pass, and checks that each shortcut gives the model's own result."""
