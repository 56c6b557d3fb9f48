"""Renamed settings. A stored run migrates to the new name, and any other use of the old one is an error."""

from typing import NamedTuple

from mjx_rwtq.errors import InputError


class Rename(NamedTuple):
    new_name: str
    format_version: int  # The first run format that stores `new_name`.
    hint: str


RENAMES = {
    "target_entropy": Rename(
        "target_entropy_per_dim",
        7,
        "keep a value from an earlier version, and divide a paper's by the number of action dimensions",
    )
}


def make_rename_error(name: str, as_flag: bool = False) -> InputError:
    old_name, new_name = (
        f"--{key.replace('_', '-')}" if as_flag else key for key in (name, RENAMES[name].new_name)
    )
    return InputError(f"{old_name} has been renamed to {new_name}; {RENAMES[name].hint}")


def restore_old_names(source_code: bytes) -> bytes:
    """Undo the renames in a user's source file, so that applying one leaves its fingerprint unchanged."""
    for name, rename in RENAMES.items():
        for separator in "_-":
            old, new = (key.replace("_", separator).encode() for key in (name, rename.new_name))
            source_code = source_code.replace(new, old)
    return source_code
