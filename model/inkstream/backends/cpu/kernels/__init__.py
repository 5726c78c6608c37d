"""The operations of the inference pass, each over a small share of a step's work."""
