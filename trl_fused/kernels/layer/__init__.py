"""The parts of a decoder layer as autograd functions. Only `functions` and `kernels` need Triton."""
