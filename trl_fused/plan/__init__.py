"""What is switched on for a run, and why anything is off."""
