"""Latent scene topology: pooling tokens into objects, the identity basis, and the metrics of the map."""
