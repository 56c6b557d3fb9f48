"""The built-in MLP, its fused kernels, and the wrapper that runs any Flax module."""
