"""How weights and activations are stored as integers, and multiplied."""
