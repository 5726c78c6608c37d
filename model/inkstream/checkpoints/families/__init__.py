"""One small file for each family of published models."""
