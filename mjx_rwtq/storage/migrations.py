"""Converts checkpoints of older formats to the current one, in memory. Stored files are never modified."""

import re
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Up to format 4, array names were the paths of Python fields. Each entry is (pattern, replacement).
_FORMAT_5_RENAMES = [
    (r"^(learner\.\w+\.optimizer)\.1\.count$", r"\1.2.count"),  # Index 1 of AdamW's state is weight decay.
    (r"^learner\.", "agent."),
    (r"^collection\.episodes\.(world\.(motion\.)?)?", "envs."),
    (r"^collection\.scales\.", "scales."),
    (r"^collection\.tally\.", "episodes."),
    (r"^experience\.replay\.", "buffer."),
    (r"^experience\.", "exploration."),
]
_MAX_RETURN, _VARIANCE = "scales.returns.largest", "scales.observations.variance"


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add missing keys: format 1 has no `.npy` groups, and formats 1 to 4 have no `format_version`."""
    return {"plain": [], "format_version": 4} | manifest


def migrate_arrays(arrays: Arrays, format_version: int) -> Arrays:
    """Convert one group of a checkpoint that was written in `format_version`."""
    if format_version < 5:
        for pattern, replacement in _FORMAT_5_RENAMES:
            arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    if format_version < 7 and _VARIANCE in arrays:
        # The normalizer added 0.01 to the standard deviation. This variance gives the same scale without it.
        arrays = arrays | {_VARIANCE: np.square(np.sqrt(arrays[_VARIANCE]) + np.float32(0.01))}
    return _convert_max_return_to_range(arrays) if _MAX_RETURN in arrays else arrays


def migrate_to_shape(name: str, array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Add the zeros that an older format lacks. Only the run's task determines the expected `shape`."""
    if array is None:  # Formats 1 to 6 have no outlier statistics.
        return np.zeros(shape, np.float32) if name.startswith("scales.outliers.") else None
    if name in ("episodes.running", "episodes.latest") and array.shape == (shape[0], 2):
        return np.pad(array, [(0, 0), (0, shape[1] - 2)])  # Runs up to 0.4 log no metrics as terms.
    return array


def _convert_max_return_to_range(arrays: Arrays) -> Arrays:
    """Keep the value normalization of formats 1 to 5, which mapped a return of 0 to 0, the maximum to 5."""
    arrays = dict(arrays)
    highest = arrays.pop(_MAX_RETURN) * np.float32(4 / 5)
    return_range = {
        "has_begun": True,
        "has_terminated": False,
        "lowest": -highest,
        "highest": highest,
        "history": np.resize([-highest, highest], 256),
        "moments": arrays["scales.batches"],
    }
    return arrays | {f"scales.returns.{name}": np.array(value) for name, value in return_range.items()}
