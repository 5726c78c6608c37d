"""The Triton kernels.

A row's result must not depend on the rest of the step. Products and attention keep one order of
summation in all their tilings, and every other kernel is compiled once, whatever the bucket.
A parameter named `count` points at the number of real rows. One named `tile`, or ending in it, is
a size rounded up to a power of two.
"""
