"""Half-precision copies of float32 weights."""
