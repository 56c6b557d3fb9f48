"""A run on disk: its directory, checkpoints and metrics, and the migration of older formats."""
