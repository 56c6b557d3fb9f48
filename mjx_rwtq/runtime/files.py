"""Path helpers, atomic writes and the location of the user's cache."""

import os
import re
import uuid
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".mjx-rwtq-partial"


def expand_user_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises if the user in `~name` is unknown.


def sanitize_filename(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_temporary_path(path: Path) -> Path:
    """Return a unique sibling of `path` to rename to or from. One left by a crash is safe to delete."""
    return path.with_name(f".{uuid.uuid4().hex[:8]}{_TEMPORARY_SUFFIX}")


def is_temporary_path(path: Path) -> bool:
    return _TEMPORARY_SUFFIX in path.name


def write_atomically(path: Path, content: bytes) -> None:
    """Write so that, even after a crash, `path` holds either its old content or all of `content`."""
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    return Path(os.environ.get("MJX_RWTQ_CACHE") or platformdirs.user_cache_dir("mjx-rwtq"))


def get_kernel_cache_directory() -> Path:
    return get_cache_directory() / "kernels"
