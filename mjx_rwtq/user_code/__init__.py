"""Loads, checks and fingerprints the tasks and algorithms that users write."""
