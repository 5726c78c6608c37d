"""Runs many requests at once over one back end: schedule a step, run it, deliver its tokens."""
