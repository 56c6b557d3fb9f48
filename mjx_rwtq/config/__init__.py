"""Settings: their schema, defaults, parsing and merging. This package does not import JAX."""
