"""RMS norm, rotary embedding and SwiGLU in one Triton kernel each. Importing its modules needs Triton."""
