"""Each route only translates between its own dialect and the `Service`."""
