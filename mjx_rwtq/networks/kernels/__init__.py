"""Fused kernels for small ReLU MLPs, on which XLA's overhead exceeds the time of the matrix multiplications.

A forward pass is one call, and a backward pass is one or two. `dispatch` is the entry point.
"""
