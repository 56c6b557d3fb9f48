"""The public functions. Each validates its arguments before it imports slow modules."""
