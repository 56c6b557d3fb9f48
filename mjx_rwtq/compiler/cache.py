"""The disk cache of compiled kernels. An entry's name is a hash of every input to its compilation."""

import enum
import functools
import hashlib
import inspect
import logging
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import llvmlite
import numpy as np
from jax.extend import core

from mjx_rwtq.compiler.primitives.rules import RULES
from mjx_rwtq.compiler.tracing import is_in_exact_scope
from mjx_rwtq.runtime import files
from mjx_rwtq.runtime.jaxprs import convert_to_numpy, get_open_jaxpr

_log = logging.getLogger(__name__)
_SCALAR_TYPES = (int, float, str, np.generic, np.dtype, enum.Enum)
_MAX_COMPRESSED_BYTES = 2**24  # A larger entry is mostly tables, and gets only zlib's checksum.
_format_dtype = functools.cache(str)  # `str(dtype)` is slow in NumPy.


def compute_kernel_name(jaxpr: Any, target_identity: str) -> str:
    is_partitionable = jax.config.values["jax_threefry_partitionable"]
    environment = f"{_hash_compiler_sources()} {jax.__version__} {is_partitionable} {target_identity}"
    return _make_name("fused", f"{environment} {_hash_jaxpr(jaxpr, {})}")


def _make_name(prefix: str, cache_key: str) -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {cache_key}".encode())
    return f"{prefix}_{digest.hexdigest()[:32]}"


@functools.cache
def _hash_compiler_sources() -> str:
    paths = *sorted(Path(__file__).parent.rglob("*")), Path(inspect.getfile(get_open_jaxpr))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".ll"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _hash_array(value: Any, dtype: Any) -> bytes:
    """Return a digest of the contents. The `repr` of a large table's own bytes would take seconds."""
    return hashlib.sha256(convert_to_numpy(value, dtype).tobytes()).digest()


def _hash_jaxpr(jaxpr: Any, hashes_by_id: dict[int, str]) -> str:
    """Hash the jaxpr's structure. `str(jaxpr)` would take seconds and omit the constants."""
    if id(jaxpr) in hashes_by_id:
        return hashes_by_id[id(jaxpr)]
    variable_ids: dict[Any, int] = {}

    def serialize(item: Any) -> Any:
        if isinstance(item, core.Var | core.Literal):
            aval: Any = item.aval
            if isinstance(item, core.Literal):
                return _hash_array(item.val, aval.dtype), aval.shape, _format_dtype(aval.dtype)
            return variable_ids.setdefault(item, len(variable_ids)), aval.shape, _format_dtype(aval.dtype)
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            return _hash_jaxpr(item, hashes_by_id)
        if isinstance(item, tuple | list):
            return [serialize(element) for element in item]
        if isinstance(item, np.ndarray | jax.Array):
            return _hash_array(item, item.dtype)
        is_scalar = item is None or isinstance(item, _SCALAR_TYPES)
        return item if is_scalar else re.sub("0x[0-9a-f]+", "", repr(item))

    open_jaxpr = get_open_jaxpr(jaxpr)
    constants = zip(getattr(jaxpr, "consts", ()), open_jaxpr.constvars, strict=False)
    parts: list[Any] = [_hash_array(value, atom.aval.dtype) for value, atom in constants]
    parts.append(serialize([open_jaxpr.constvars, open_jaxpr.invars]))
    for equation in open_jaxpr.eqns:
        name, is_exact = equation.primitive.name, is_in_exact_scope(equation)
        ignored = RULES[name].ignored_parameters if name in RULES else ()
        parameters = sorted(item for item in equation.params.items() if item[0] not in ignored)
        parts.append(serialize([name, is_exact, equation.invars, equation.outvars, parameters]))
    parts.append(serialize(open_jaxpr.outvars))
    hashes_by_id[id(jaxpr)] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return hashes_by_id[id(jaxpr)]


def compile_with_cache(prefix: str, cache_key: str, compile_fn: Callable[[str], bytes]) -> tuple[str, bytes]:
    """Return the name and code of a kernel written in LLVM IR. A cache miss calls `compile_fn(name)`."""
    name = _make_name(prefix, cache_key)
    return name, load_or_build(files.get_kernel_cache_directory() / name, lambda: compile_fn(name))


def load_or_build(path: Path, build_fn: Callable[[], bytes]) -> bytes:
    """Return the entry at `path`, rebuilding it if it is missing or corrupt, since it will be executed."""
    try:
        return zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        code = build_fn()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, zlib.compress(code, level=int(len(code) <= _MAX_COMPRESSED_BYTES)))
    except OSError as error:
        _log.warning("The kernel could not be cached, so the next process will compile it again: %s", error)
    return code
