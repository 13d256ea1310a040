"""What a model is made of: its head, layers, mixers, adapters and weights."""
