"""The layout of an observation: named groups with shapes and dtypes, which travel as one float32 vector."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_COMPACT_DTYPES = "uint8", "int8", "uint16", "int16", "float16"  # Float32 represents each of these exactly.


def get_storage_dtype(value: object) -> str:
    dtype = str(getattr(value, "dtype", ""))
    return dtype if dtype in _COMPACT_DTYPES else "float32"


class ObservationGroup(NamedTuple):
    """One entry of the dictionary that `Task.observe` or `Task.observe_for_critic` returns."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    is_privileged: bool = False  # Whether it is from `observe_for_critic`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ObservationSpec:
    """Converts between an observation vector and its `groups`, which are flattened in this order."""

    groups: tuple[ObservationGroup, ...]

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(group.size for group in self.groups)

    @property
    def names(self) -> list[str]:
        return [group.name for group in self.groups]

    def split(self, observation: jax.Array) -> dict[str, jax.Array]:
        """Return each group, [..., *shape], of `observation`, [..., size]. Later columns are ignored."""
        ends, batch_shape = np.cumsum([group.size for group in self.groups]), observation.shape[:-1]
        return {
            group.name: observation[..., end - group.size : end].reshape(*batch_shape, *group.shape)
            for group, end in zip(self.groups, ends, strict=True)
        }

    def join(self, arrays: Mapping[str, jax.Array]) -> jax.Array:
        """Invert `split`: return the float32 vector, [..., size], of one array [..., *shape] per group."""
        vectors = []
        for group in self.groups:
            array = jnp.asarray(arrays[group.name], jnp.float32)
            vectors.append(array.reshape(*array.shape[: array.ndim - len(group.shape)], group.size))
        return jnp.concatenate(vectors, axis=-1)

    def select(self, names: Collection[str]) -> "ObservationSpec":
        return ObservationSpec(tuple(group for group in self.groups if group.name in names))

    def drop_privileged(self) -> "ObservationSpec":
        return ObservationSpec(tuple(group for group in self.groups if not group.is_privileged))

    def truncate(self, size: int) -> "ObservationSpec":
        """Keep the first `size` values that are not privileged, and all privileged ones."""
        groups = []
        for group in self.groups:
            if group.is_privileged or group.size <= size:
                groups.append(group)
            elif size > 0:
                groups.append(group._replace(shape=(size,)))
            size -= group.size
        return ObservationSpec(tuple(groups))

    def find_columns(self, subset: "ObservationSpec") -> np.ndarray:
        """Return the indices of the values of `subset` in this spec's vector."""
        starts = dict(zip(self.names, np.cumsum([0, *(group.size for group in self.groups)]), strict=False))
        return np.concatenate([starts[group.name] + np.arange(group.size) for group in subset.groups])
