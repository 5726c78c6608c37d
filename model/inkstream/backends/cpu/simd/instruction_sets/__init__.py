"""Each processor's own instructions for integer dot products. All give the same sums."""
