"""The Triton kernels.

A row's result must not depend on the rest of the step. Each kernel but the product is therefore
compiled once, whatever the bucket, and the product keeps one order of summation in all its tiles.
A parameter named `count` points at the number of real rows. One named `tile`, or ending in it, is
a size rounded up to a power of two.
"""
