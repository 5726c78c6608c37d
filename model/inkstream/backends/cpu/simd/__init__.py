"""What kernels are written with: vectors, pointers, maths, and their compiler."""
