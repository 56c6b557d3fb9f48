"""A trained policy that runs in NumPy, and its `.npz` file format."""

import functools
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mjx_rwtq.errors import InputError, check_format_version
from mjx_rwtq.policy.operations import INPUT, Arrays, NumpyInterpreter, OperationList, Reference
from mjx_rwtq.policy.validation import validate_arrays, validate_metadata, validate_operations

FORMAT_VERSION = 2  # The newest format.
_MAX_DECOMPRESSION_GROWTH = 2**28  # Bytes. `to_bytes` does not compress, but a user may.


class PolicyLike(Protocol):
    """A callable from observations to actions, with the `metadata` of a `Policy`."""

    @property
    def metadata(self) -> dict[str, Any]: ...

    def __call__(self, observation: ArrayLike) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Policy:
    """A deterministic policy, including its observation normalization and action scaling."""

    metadata: dict[str, Any]  # The task, the input and output layout, and the run that trained the policy.
    arrays: Arrays  # The constants, and probes: inputs and outputs of the trained network, to verify exports.
    operations: OperationList | None = None  # None for the built-in MLP, which `metadata` describes.

    @property
    def format_version(self) -> int:
        return 1 if self.operations is None else 2

    @property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (weight, bias) of each layer of the built-in MLP."""
        layer_count = len(self.metadata["hidden_layers"]) + 1
        return [(self.arrays[f"weight_{k}"], self.arrays[f"bias_{k}"]) for k in range(layer_count)]

    def get_forward_pass(self) -> tuple[OperationList, Arrays]:
        """Return the operations from raw observation to action, and their constants."""
        if self.operations is None:
            return _build_mlp_forward_pass(self.arrays, self.metadata)
        return self.operations, self.arrays

    def get_export_metadata(self) -> dict[str, Any]:
        """Return `metadata` plus the action bounds, for ONNX and C files, which have no `arrays`."""
        bounds = {name: self.arrays[name].tolist() for name in ("action_low", "action_high")}
        return self.metadata | bounds | {"format_version": self.format_version}

    @functools.cached_property
    def _interpreter(self) -> NumpyInterpreter:
        return NumpyInterpreter(*self.get_forward_pass())

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.metadata, self.arrays, self.operations)  # `_interpreter` cannot be pickled.

    def __call__(self, observation: ArrayLike) -> np.ndarray:
        """Map a raw `observation` [..., observation_size] to an action [..., action_size].

        The action is within the task's bounds. A discrete policy returns int64 indices of shape [...].
        """
        actions = self._interpreter.compute_results(to_observation_array(observation, self.metadata))[-1]
        return actions[..., 0].astype(np.int64)[()] if self.metadata["output"] == "argmax" else actions

    def to_bytes(self) -> bytes:
        metadata = json.dumps({**self.metadata, "format_version": self.format_version})
        entries: dict[str, Any] = {"metadata": metadata, **self.arrays}
        if self.operations is not None:
            entries["operations"] = self.operations.to_json()
        buffer = io.BytesIO()
        np.savez(buffer, **entries)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(content: bytes, path: Path) -> "Policy":
        """Load and validate the `content` of an `.npz` file. `path` is only used in error messages."""
        try:
            arrays = _read_npz(content)
            metadata = json.loads(arrays.pop("metadata").item())
            check_format_version(path, metadata["format_version"], FORMAT_VERSION)
            validate_metadata(metadata)
            validate_arrays(arrays, metadata)
            if metadata["format_version"] == 1:
                return Policy(metadata, arrays)
            operations = OperationList.from_json(arrays.pop("operations").item())
            validate_operations(operations, arrays, metadata)
            return Policy(metadata, arrays, operations)
        except InputError:
            raise
        except Exception as error:  # The zip, npy and JSON parsers share no narrower base class.
            raise InputError(
                f"{path} is corrupt or is not an mjx-rwtq policy ({error}); export it again"
            ) from error


def _read_npz(content: bytes) -> dict[str, np.ndarray]:
    size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if size > len(content) + _MAX_DECOMPRESSION_GROWTH:
        raise ValueError(f"it would decompress to {size:,} bytes")
    # NumPy rejects pickles by default, so loading executes no code from the file.
    return dict(np.lib.npyio.NpzFile(io.BytesIO(content)))


def to_observation_array(observation: ArrayLike, metadata: dict[str, Any]) -> np.ndarray:
    """Convert `observation` to float32, and check the size of its last axis."""
    array, size = np.asarray(observation, np.float32), metadata["observation_size"]
    if array.shape[-1:] != (size,):
        raise InputError(f"a {metadata['task']} observation has {size} values, but got shape {array.shape}")
    return array


def add_pre_and_postprocessing(
    network: OperationList, arrays: Arrays, metadata: Mapping[str, Any]
) -> tuple[OperationList, Arrays]:
    """Wrap `network` in observation normalization and action scaling, whose constants extend `arrays`."""
    operations, constants = OperationList(), dict(arrays)
    add = operations.add
    x: Reference = add("div", add("sub", INPUT, "observation_mean"), "observation_scale")
    if (clip := metadata["observation_clip"]) is not None:
        constants |= _make_scalars(observation_low=-clip, observation_high=clip)
        x = add("min", add("max", x, "observation_low"), "observation_high")
    x = operations.inline(network, x)
    if metadata["output"] == "argmax":
        add("argmax", x, shape=(1, len(metadata["action_levels"])))
        return operations, constants
    if metadata["output"] == "tanh":
        x = add("tanh", x)
    low, high = arrays["action_low"], arrays["action_high"]
    constants |= {"action_middle": (low + high) / 2, "action_radius": (high - low) / 2}
    x = add("add", add("mul", x, "action_radius"), "action_middle")
    add("min", add("max", x, "action_low"), "action_high")
    return operations, constants


def _build_mlp_forward_pass(arrays: Arrays, metadata: Mapping[str, Any]) -> tuple[OperationList, Arrays]:
    """Build the operations of a format 1 policy, which stores only the layers of the built-in MLP."""
    network, constants = OperationList(), {**arrays, **_make_scalars(zero=0)}
    add, epsilon = network.add, metadata["rms_norm_epsilon"]

    def add_dense(x: Reference, layer: int) -> int:
        product = add("matmul", x, f"weight_{layer}", shape=(1, 1, *arrays[f"weight_{layer}"].shape))
        return add("add", product, f"bias_{layer}")

    x: Reference = INPUT
    for layer, width in enumerate(metadata["hidden_layers"]):
        x = add_dense(x, layer)
        if epsilon is not None:
            constants |= _make_scalars(epsilon=epsilon, **{f"width_{layer}": width})
            mean_square = add("div", add("sum", add("mul", x, x), shape=(1, width)), f"width_{layer}")
            x = add("div", x, add("sqrt", add("add", mean_square, "epsilon")))
        x = add("max", x, "zero") if metadata["activation"] == "relu" else add("tanh", x)
    add_dense(x, len(metadata["hidden_layers"]))
    return add_pre_and_postprocessing(network, constants, metadata)


def _make_scalars(**values: float) -> dict[str, np.ndarray]:
    return {name: np.array(value, np.float32) for name, value in values.items()}
