"""From a model's name to what a back end is made of, by way of the weight cache.

A start that finds its model in the cache never imports torch, and reads no float weights.
"""
