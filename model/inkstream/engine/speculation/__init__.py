"""Speculative decoding.

A step with few rows spends its time reading weights, so a few more rows cost little. They are
filled with drafts. Each draft is computed as if it had been drawn, and kept only if the draw then
agrees. A draw depends on nothing but the tokens before it, so drafts change the speed and never
the answer.
"""
