"""Every private name of TRL, transformers, PEFT and torch that we use, and the patching helpers."""
