"""Choosing a token: `rules` reads the options, and a back end carries out the `Draw`."""
