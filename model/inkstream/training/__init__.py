"""Training a character-level GPT: from a text file to a folder that can be served."""
