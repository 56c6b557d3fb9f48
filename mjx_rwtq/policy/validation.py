"""Validation of a policy file, whose defects would otherwise cause wrong actions or late errors.

Every function raises a `ValueError` or a `KeyError` that names the invalid entry.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mjx_rwtq.policy.operations import Arrays, OperationList, infer_result_sizes, list_constant_reads


def _is_positive_int(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_positive_or_none(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < math.inf)


def _is_observation_part(value: Any) -> bool:
    has_name = isinstance(value, dict) and isinstance(value.get("name"), str)
    return has_name and type(value.get("size")) is int and value["size"] >= 0


def _is_list_or_none(value: Any, is_valid_item: Callable[[Any], bool]) -> bool:
    return value is None or (isinstance(value, list) and all(map(is_valid_item, value)))


_OPTIONAL_KEYS = "task_origin", "control_period", "actuators", "observation_parts"  # Older files lack them.
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "task": lambda value: isinstance(value, str),
    "task_origin": lambda value: value is None or isinstance(value, dict),
    "algo": lambda value: isinstance(value, str),
    "seed": lambda value: type(value) is int,
    "steps": lambda value: type(value) is int,
    "observation_size": _is_positive_int,
    "action_size": _is_positive_int,
    "action_levels": lambda value: isinstance(value, list),
    "output": lambda value: value in ("tanh", "clip", "argmax"),
    "observation_clip": _is_positive_or_none,
    "control_period": _is_positive_or_none,
    "actuators": lambda value: _is_list_or_none(value, lambda name: isinstance(name, str)),
    "observation_parts": lambda value: _is_list_or_none(value, _is_observation_part),
}
_FORMAT_1_VALIDATORS: dict[str, Callable[[Any], bool]] = _VALIDATORS | {
    "hidden_layers": lambda value: isinstance(value, list) and all(map(_is_positive_int, value)),
    "activation": lambda value: value in ("relu", "tanh"),
    "rms_norm_epsilon": _is_positive_or_none,
}


def validate_metadata(metadata: Mapping[str, Any]) -> None:
    metadata = {**dict.fromkeys(_OPTIONAL_KEYS), **metadata}
    for key, is_valid in (_FORMAT_1_VALIDATORS if metadata["format_version"] == 1 else _VALIDATORS).items():
        if not is_valid(metadata[key]):
            raise ValueError(f"invalid metadata: {key} is {metadata[key]!r:.40}")
    parts = metadata["observation_parts"]
    if parts is not None and sum(part["size"] for part in parts) != metadata["observation_size"]:
        raise ValueError("the sizes in observation_parts do not sum to observation_size")


def validate_arrays(arrays: Arrays, metadata: Mapping[str, Any]) -> None:
    for name, shape in _get_expected_shapes(arrays, metadata).items():
        if arrays[name].shape != shape:
            raise ValueError(f"{name} has shape {arrays[name].shape}, expected {shape}")
        _require_finite(name, arrays[name])
    if (arrays["observation_scale"] <= 0).any():
        raise ValueError("observation_scale is not positive")
    if (arrays["action_low"] > arrays["action_high"]).any():
        raise ValueError("action_low exceeds action_high")


def validate_operations(operations: OperationList, arrays: Arrays, metadata: Mapping[str, Any]) -> None:
    sizes = infer_result_sizes(operations, arrays, metadata["observation_size"])
    for name in set(list_constant_reads(operations)):
        _require_finite(name, arrays[name])
    if sizes[-1:] != [metadata["action_size"]]:
        raise ValueError("the last operation does not return action_size values")
    last, expected = operations[-1], ("argmax", (1, len(metadata["action_levels"])))
    if metadata["output"] == "argmax" and (last.name, last.shape) != expected:
        raise ValueError("the last operation is not an argmax over action_levels")


def _require_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ValueError(f"{name} contains non-finite or non-numeric values")


def _get_expected_shapes(arrays: Arrays, metadata: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    observation_size, action_size = metadata["observation_size"], metadata["action_size"]
    is_discrete, probe_count = metadata["output"] == "argmax", max(len(arrays["probe_observations"]), 1)
    # A discrete action is a single index, which may set any number of controls.
    control_count = arrays["action_low"].size if is_discrete else action_size
    shapes: dict[str, tuple[int, ...]] = {
        "observation_mean": (observation_size,),
        "observation_scale": (observation_size,),
        "action_low": (control_count,),
        "action_high": (control_count,),
        "probe_observations": (probe_count, observation_size),
        "probe_actions": (probe_count,) if is_discrete else (probe_count, action_size),
    }
    if metadata["format_version"] > 1:
        return shapes
    output_size = len(metadata["action_levels"]) if is_discrete else action_size
    widths = observation_size, *metadata["hidden_layers"], output_size
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
        shapes |= {f"weight_{layer}": (fan_in, fan_out), f"bias_{layer}": (fan_out,)}
    if unused := sorted(name for name in arrays if name.startswith("weight_") and name not in shapes):
        raise ValueError(f"hidden_layers has no layer for {unused[0]}")
    return shapes
