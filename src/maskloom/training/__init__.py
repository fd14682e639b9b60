"""`ml.train` and `maskloom train`: from text to a model."""
