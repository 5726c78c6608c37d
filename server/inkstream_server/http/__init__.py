"""What every route shares: access, limits on bodies, errors, event streams and the log."""
