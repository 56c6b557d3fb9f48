"""`load_policy` and `export`, and the output files that the API writes."""

import logging
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from mjx_rwtq.config.settings import WHICH
from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.policy.policy import Policy, PolicyLike
from mjx_rwtq.runtime import files
from mjx_rwtq.runtime.files import PathLike, expand_user_path
from mjx_rwtq.storage.run_directory import RunDirectory, locate_seed

_log = logging.getLogger(__name__)
_MAX_EXPORT_ERROR = 1e-4  # A fraction of the action range. Rounding gives about 1e-6.


def load_policy(source: PathLike, which: str = "best") -> PolicyLike:
    """Load a policy, which runs without JAX.

    Args:
        source: An `.npz` file, an `.onnx` file or a run directory.
        which: A run's "best" or "last" policy.

    Returns:
        A callable from raw observations, [observation_size] or [batch, observation_size], to actions in the
        task's range, [action_size] or [batch, action_size]. It has a `metadata` dictionary.
    """
    path, which = expand_user_path(source), WHICH("which", which)
    if path.is_dir():
        return _load_from_run(path, which)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; pass a run directory, an .npz or an .onnx"
        ) from error
    return _decode_policy(content, path)


def export(run: PathLike, output: PathLike, which: str = "best") -> dict[str, Any]:
    """Write a policy to a file, after verifying that file against the trained network.

    Args:
        run: A run directory or an `.npz` policy.
        output: The file to write. Its suffix selects the format: `.npz`, `.onnx` or `.c`.
        which: A run's "best" or "last" policy.

    Returns:
        `output`, `task`, `algo`, `seed`, `steps`, and `max_error`, the largest action error.
        `max_error` is None for a C file if no C compiler is installed.
    """
    path = resolve_output_path(output, (".npz", ".onnx", ".c"))
    policy = load_policy(run, which)
    if not isinstance(policy, Policy):
        raise InputError(f"{run} is an ONNX model already; export from its run directory or an .npz")
    content, actions = (_export_c if path.suffix.lower() == ".c" else _export_network)(policy, path)
    error = None if actions is None else _check_export_error(actions, policy, path)
    write_output(path, content)
    origin = {name: policy.metadata[name] for name in ("task", "algo", "seed", "steps")}
    return {"output": str(path), "max_error": error, **origin}


def _export_network(policy: Policy, path: Path) -> tuple[bytes, np.ndarray]:
    """Return the content of an `.npz` or `.onnx` file, and its actions for the probe observations."""
    if path.suffix.lower() == ".onnx":
        from mjx_rwtq.policy.onnx_model import to_onnx

        content = to_onnx(policy)
    else:
        content = policy.to_bytes()
    exported = _decode_policy(content, path)
    # One at a time, so that memory does not grow with the number of probes.
    return content, np.array([exported(observation) for observation in policy.arrays["probe_observations"]])


def _export_c(policy: Policy, path: Path) -> tuple[bytes, np.ndarray | None]:
    """Return the C source, and its actions for the probe observations if a C compiler is installed."""
    from mjx_rwtq.policy import c_source

    prefix = c_source.get_symbol_prefix(path)
    content = c_source.generate_c_source(policy, prefix)
    if compiler := c_source.find_compiler():
        return content, c_source.run_c_policy(content, prefix, policy.arrays["probe_observations"], compiler)
    _log.warning("warning: no C compiler was found to verify %s; install gcc or clang.", path)
    return content, None


def _check_export_error(actions: np.ndarray, policy: Policy, path: Path) -> float:
    arrays, expected = policy.arrays, policy.arrays["probe_actions"]
    errors = abs(actions.reshape(expected.shape) - expected)
    span = 1 if policy.metadata["output"] == "argmax" else arrays["action_high"] - arrays["action_low"]
    if not np.all(errors <= _MAX_EXPORT_ERROR * span):
        raise RunError(
            f"the export differs from the trained policy by {errors.max():.1e}, so {path} was not written"
        )
    return float(errors.max())


def _decode_policy(content: bytes, path: Path) -> PolicyLike:
    if path.suffix.lower() != ".onnx":
        return Policy.from_bytes(content, path)
    from mjx_rwtq.policy.onnx_model import OnnxPolicy

    return OnnxPolicy(content, path)


def _load_from_run(path: Path, which: str) -> Policy:
    run, seed_index = locate_seed(path)
    directory = run.get_seed_directories(run.load_settings())[seed_index]
    try:
        policy = directory.load_policy(which)
    except InputError as error:
        command = f"`mjx-rwtq train --run {shlex.quote(str(run.path))}`"
        raise InputError(f"{which}.npz in {path} is damaged; {command} rewrites it") from error
    if policy is None and which == "best" and (policy := directory.load_policy("last")):
        _log.warning("%s has not been evaluated yet, so this is its last policy.", path)
    if policy is None:
        raise InputError(f"{path} has no {which} policy yet; let it train until it has saved one")
    return policy


def resolve_output_path(output: PathLike, suffixes: tuple[str, ...]) -> Path:
    path = expand_user_path(output)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(
            f"the output must be a file that ends in {' or '.join(suffixes)}, not {str(output)!r}"
        )
    if path.name in ("best.npz", "last.npz") and any(
        RunDirectory(parent).exists for parent in path.resolve().parents[:2]
    ):
        raise InputError(f"{path} belongs to a run; choose another name")
    return path


def write_output(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another --output") from error
