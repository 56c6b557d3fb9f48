"""Every private MJX function that is called or patched. Lookups require a tested MJX version."""

import contextlib
import functools
import importlib.metadata
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax

from mjx_rwtq.errors import InputError
from mjx_rwtq.sim import mjx

TESTED_VERSION = "4.2"  # As in pyproject.toml.

# MJX calls these for every body and joint, mostly with the same shapes.
_MATH_FUNCTIONS = (
    *("norm", "normalize", "normalize_with_norm", "make_frame", "rotate"),
    *("quat_mul", "quat_to_mat", "quat_integrate", "axis_angle_to_quat"),
    *("inert_mul", "transform_motion", "motion_cross", "motion_cross_force"),
)

_patch_lock = threading.RLock()
_get_version = functools.cache(lambda: importlib.metadata.version("mujoco-mjx"))


class UnsupportedFeatureError(InputError):
    """The task needs a feature that C MuJoCo supports and MJX does not."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}; use --physics auto or --physics mujoco{hint and ', or '}{hint}")
        self.cause = cause


def require_tested_version() -> None:
    if not _get_version().startswith(f"{TESTED_VERSION}."):
        hint = f"pip install 'mujoco-mjx=={TESTED_VERSION}.*'"
        raise UnsupportedFeatureError(f"MJX {_get_version()} has not been tested", hint)


def get_namespace(module: str) -> MutableMapping[str, Any]:
    """Return the globals of `mjx._src.<module>`."""
    require_tested_version()
    return vars(getattr(mjx._src, module))


def get_collider_table() -> MutableMapping[Any, Any]:
    """Return MJX's collision functions, keyed by pairs of geom types."""
    return get_namespace("collision_driver")["_COLLISION_FUNC"]


def _bind_lazily(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments: get_namespace(module)[name](*arguments)


get_geom_pairs = _bind_lazily("collision_driver", "geom_pairs")
get_geom_groups = _bind_lazily("collision_driver", "_geom_groups")
get_contact_groups = _bind_lazily("collision_driver", "_contact_groups")
has_collider = _bind_lazily("collision_driver", "has_collision_fn")
compute_velocity_derivative = _bind_lazily("derivative", "deriv_smooth_vel")
cast_ray = _bind_lazily("ray", "ray_geom")
make_frame = _bind_lazily("math", "make_frame")
multiply_quaternions = _bind_lazily("math", "quat_mul")
convert_quaternion_to_matrix = _bind_lazily("math", "quat_to_mat")
advance_state = _bind_lazily("forward", "_advance")


@contextlib.contextmanager
def patch_entries(table: MutableMapping[Any, Any], replacements: Mapping[Any, Any]) -> Iterator[None]:
    """Replace entries of `table` while a step is traced, so that other users of MJX are unaffected."""
    with _patch_lock:
        originals = {key: table[key] for key in replacements}
        table.update(replacements)
        try:
            yield
        finally:
            table.update(originals)


@contextlib.contextmanager
def cache_math_traces() -> Iterator[None]:
    """Trace each of `_MATH_FUNCTIONS` once per signature. Inlining the traces leaves a kernel unchanged."""
    math = get_namespace("math")
    with _patch_lock, patch_entries(math, {name: _cache_traces(math[name]) for name in _MATH_FUNCTIONS}):
        yield


@functools.cache
def _cache_traces(function: Callable[..., Any]) -> Callable[..., Any]:
    jitted = jax.jit(function, inline=True)

    def call(*arguments: Any, **options: Any) -> Any:
        # `jit` would round a NumPy argument to float32, and cannot trace an `axis`.
        can_jit = not options and all(isinstance(argument, jax.Array) for argument in arguments)
        return (jitted if can_jit else function)(*arguments, **options)

    return call
