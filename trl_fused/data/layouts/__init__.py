"""Records to rows in TRL's format."""
