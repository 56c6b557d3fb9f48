"""Expose the batched simulation through the Brax, Gymnasium and Stable-Baselines3 interfaces."""
