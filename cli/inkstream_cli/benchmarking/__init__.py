"""Times a running server, as `inkstream bench` does."""
