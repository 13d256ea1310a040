"""TRL's trainers and configs with our loss path. Import them from `trl_fused`."""
