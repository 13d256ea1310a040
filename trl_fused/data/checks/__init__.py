"""What rows and their tokens must pass before training, and the report of `trl-fused check`."""
