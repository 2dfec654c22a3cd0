"""A model at work: its inputs, the forward pass, decoding, checkpoints and the cache."""
