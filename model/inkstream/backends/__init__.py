"""What computes a step: `reference` (torch) and `cpu` (numba), behind one `interface`."""
