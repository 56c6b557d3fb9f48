"""Training: the device loop that simulates, stores and updates, and the host loop that drives it."""
