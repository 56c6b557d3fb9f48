"""Traces any actor into an operation list. Only training needs this subpackage, which imports JAX."""
