"""Converts a pytree of arrays to and from one float32 vector and one int32 vector."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.compiler import abi


class VectorLayout:
    """The layout of a pytree like `shapes`. Floating-point leaves are values, and the others are words."""

    def __init__(self, shapes: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._is_value = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in self._leaves]

    def pack(self, tree: Any) -> tuple[jax.Array, jax.Array]:
        pairs = list(zip(jax.tree.leaves(tree), self._is_value, strict=True))
        values = [jnp.ravel(leaf).astype(jnp.float32) for leaf, is_value in pairs if is_value]
        words = [abi.encode_rows(leaf[None])[0] for leaf, is_value in pairs if not is_value]
        return jnp.concatenate(values), jnp.concatenate([jnp.zeros(0, jnp.int32), *words])

    def unpack(self, values: jax.Array, words: jax.Array) -> Any:
        def split(vector: jax.Array, is_value: bool) -> Any:
            sizes = (x.size for x, flag in zip(self._leaves, self._is_value, strict=True) if flag == is_value)
            return iter(jnp.split(vector, list(itertools.accumulate(sizes))))

        value_parts, word_parts = split(values, True), split(words, False)
        leaves = [
            next(value_parts).reshape(leaf.shape).astype(leaf.dtype)
            if is_value
            else abi.decode_rows(next(word_parts)[None], leaf)[0]
            for leaf, is_value in zip(self._leaves, self._is_value, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)
