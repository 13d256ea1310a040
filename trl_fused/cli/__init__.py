"""The `trl-fused` command."""
