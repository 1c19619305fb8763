"""Finding phrases in images with a stored model."""
