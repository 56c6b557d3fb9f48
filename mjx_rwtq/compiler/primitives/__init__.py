"""The lowering rules of JAX primitives. Importing this package registers them in `rules.RULES`."""

from mjx_rwtq.compiler.primitives import control, elementwise, indexing, layout, linalg, random, reductions

__all__ = ["control", "elementwise", "indexing", "layout", "linalg", "random", "reductions"]
