"""Enforces the JAX configuration that this package assumes, whatever the calling program has set."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Iterator

_DEFAULTS = {
    "enable_x64": False,
    "default_prng_impl": "threefry2x32",
    "threefry_partitionable": True,
    "legacy_prng_key": "allow",
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
}
_defaults_active = contextvars.ContextVar("defaults_active", default=False)


@contextlib.contextmanager
def use_jax_defaults() -> Iterator[None]:
    """Apply `_DEFAULTS` in the calling thread. JAX is imported only if its configuration may differ."""
    has_overrides = any(os.getenv(f"JAX_{name.upper()}") for name in _DEFAULTS)
    with contextlib.ExitStack() as stack:
        stack.callback(_defaults_active.reset, _defaults_active.set(True))
        if "jax" in sys.modules or has_overrides or _excludes_cpu(os.getenv("JAX_PLATFORMS")):
            import jax

            platforms = jax.config.values["jax_platforms"]
            if _excludes_cpu(platforms):  # Calls to C MuJoCo need the CPU backend.
                jax.config.update("jax_platforms", f"{platforms},cpu")
            for name, value in _DEFAULTS.items():
                stack.enter_context(getattr(jax, name)(value))
        yield


def are_jax_defaults_active() -> bool:
    return _defaults_active.get()


@contextlib.contextmanager
def preserve_jax_settings() -> Iterator[None]:
    """Apply `_DEFAULTS`, and on exit restore the global values, which a user's file may have changed."""
    import jax

    original_values = {name: getattr(jax, name).get_global() for name in _DEFAULTS}
    try:
        with use_jax_defaults():
            yield
    finally:
        for name, value in original_values.items():
            jax.config.update(f"jax_{name}", value)


def _excludes_cpu(platforms: str | None) -> bool:
    return bool(platforms) and "cpu" not in str(platforms)
