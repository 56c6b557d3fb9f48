"""Checkpoints: named groups of arrays, with a manifest of checksums.

Seed k has the groups `state_k`, which Orbax writes, and `buffer_k`, its replay buffer. That is stored as
`.npy` files, because Orbax would copy it twice.
"""

import json
import logging
import os
import re
import shutil
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from numpy.lib import format as npy

from mjx_rwtq.config.toml_file import FORMAT_VERSION
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import files
from mjx_rwtq.storage.migrations import Arrays, migrate_arrays, migrate_manifest
from mjx_rwtq.storage.run_directory import RunDirectory, list_checkpoint_steps

_log = logging.getLogger(__name__)
_MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    steps: int
    groups: dict[str, Arrays]
    metadata: dict[str, Any]


class CheckpointStore:
    """A directory of checkpoints, each named by its step count."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()  # Orbax rejects relative paths.

    def list_steps(self) -> list[int]:
        return list_checkpoint_steps(self._directory)

    def save(self, checkpoint: Checkpoint, max_to_keep: int) -> None:
        """Write `checkpoint` atomically, then delete all but the latest `max_to_keep`."""
        path = self._directory / str(checkpoint.steps)
        partial_path = files.make_temporary_path(path)
        groups = {name: group for name, group in checkpoint.groups.items() if group}
        npy_groups = [name for name in groups if name.startswith("buffer_")]
        self._directory.mkdir(exist_ok=True)
        try:
            partial_path.mkdir()
            for name, group in groups.items():
                write_group = _write_npy_group if name in npy_groups else _write_orbax_group
                write_group(partial_path / name, group)
            manifest = {
                "format_version": FORMAT_VERSION,
                "groups": list(groups),
                "plain": npy_groups,
                "notes": checkpoint.metadata,
                "crc32": _sync_and_checksum_files(partial_path),
            }
            files.write_atomically(partial_path / _MANIFEST_FILE, json.dumps(manifest, indent=2).encode())
            files.fsync_path(partial_path)
            partial_path.rename(path)
            files.fsync_path(self._directory)
            for steps in self.list_steps()[:-max_to_keep]:
                (self._directory / str(steps)).rename(files.make_temporary_path(path))
        finally:
            self._delete_partial_checkpoints()

    def load_latest(self, only_group: str | None = None) -> Checkpoint | None:
        """Load the latest intact checkpoint, if there is any: every group, or just `only_group`."""
        failures = []
        for steps in reversed(self.list_steps()):
            path = self._directory / str(steps)
            try:
                manifest = migrate_manifest(json.loads((path / _MANIFEST_FILE).read_bytes()))
                names = [name for name in manifest["groups"] if only_group in (None, name)]
                metadata = manifest["notes"]
                _verify_checksums(path, manifest, names)
            except (FileNotFoundError, ValueError, KeyError) as error:
                failures.append(f"checkpoint {steps} is damaged ({error})")
                continue
            if failures:
                _log.warning("The %s; using checkpoint %d instead.", " and ".join(failures), steps)
            groups = {}
            for name in names:
                read_group = _read_npy_group if name in manifest["plain"] else _make_checkpointer().restore
                groups[name] = migrate_arrays(read_group(path / name), manifest["format_version"])
            return Checkpoint(steps, groups, metadata)
        if failures:
            raise InputError(
                f"{failures[0]} and {self._directory} holds no intact one; restore it, or start a new run"
            )
        return None

    def preserve_latest(self) -> None:
        """Copy the latest checkpoint to a name that `save` never deletes."""
        for steps in self.list_steps()[-1:]:
            copy_path = self._directory / f"{steps}-before-divergence"
            shutil.copytree(self._directory / str(steps), copy_path, dirs_exist_ok=True)

    def rename_damaged(self, resume_steps: int) -> None:
        """Rename the checkpoints after `resume_steps`, so that their step counts can be saved again."""
        for steps in self.list_steps():
            if steps > resume_steps:
                path = self._directory / str(steps)
                path.rename(path.with_name(f"{steps}-damaged-{uuid.uuid4().hex[:4]}"))
        self._delete_partial_checkpoints()

    def _delete_partial_checkpoints(self) -> None:
        for path in filter(files.is_temporary_path, self._directory.glob("*")):
            shutil.rmtree(path, ignore_errors=True)


def load_latest_state(run: RunDirectory, seed_index: int) -> Arrays:
    """Load one seed's arrays from the latest checkpoint of `run`, without its replay buffer."""
    group = f"state_{seed_index}"
    checkpoint = CheckpointStore(run.checkpoints_path).load_latest(group)
    if checkpoint is None:
        raise InputError(f"{run.path} has no checkpoint yet; train it until it saves one")
    return checkpoint.groups[group]


def _make_checkpointer() -> ocp.Checkpointer:
    """Return a checkpointer that waits for no other process, since this one holds the complete arrays."""
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(index, {index}, f"process_{index}")
    # Floats barely compress, and compression would occupy a core.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _write_orbax_group(directory: Path, arrays: Arrays) -> None:
    try:
        _make_checkpointer().save(directory, arrays)
    except ValueError as error:  # TensorStore reports a failed write as a ValueError.
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    for marker in directory.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax writes the absolute path here, but only checks that the file exists.


def _write_npy_group(directory: Path, arrays: Arrays) -> None:
    directory.mkdir()
    for name, array in arrays.items():
        contiguous = np.asarray(array, order="C")
        with (directory / f"{name}.npy").open("wb") as file:  # `np.save` would hide a failed write's errno.
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(contiguous))
            file.write(contiguous.data)


def _read_npy_group(directory: Path) -> Arrays:
    """Memory-map the arrays, so that they occupy memory only as they are accessed."""
    return {path.stem: np.load(path, mmap_mode="c") for path in directory.glob("*.npy")}


def _sync_and_checksum_files(directory: Path) -> dict[str, int]:
    paths = sorted(directory.rglob("*"))
    for path in paths:
        files.fsync_path(path)
    return {path.relative_to(directory).as_posix(): _compute_crc32(path) for path in paths if path.is_file()}


def _verify_checksums(directory: Path, manifest: dict[str, Any], group_names: list[str]) -> None:
    """Raise `ValueError` if a file of `group_names` is corrupted. Orbax does not detect all corruption."""
    skipped_prefixes = tuple(f"{name}/" for name in manifest["groups"] if name not in group_names)
    for name, checksum in manifest["crc32"].items():
        if not name.startswith(skipped_prefixes) and _compute_crc32(directory / name) != checksum:
            raise ValueError(f"{name} has the wrong checksum")


def _compute_crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
