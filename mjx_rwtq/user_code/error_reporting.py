"""Converts an exception in user code to a one-line `InputError` with its location and a hint."""

import contextlib
from collections.abc import Iterator

import rwtq_envs
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime.source_location import find_exception_location

# Keyed by class name, to avoid importing JAX.
_TRACER_ERROR_HINTS = {
    "TracerBoolConversionError": "use jnp.where, &, | and ~ instead of if, and, or, not, min and max",
    "TracerArrayConversionError": "use jax.numpy instead of numpy, and jnp.array(table)[index] for a lookup",
    "TracerIntegerConversionError": "use jnp.array(table)[index], or a static range",
    "ConcretizationTypeError": "keep values as arrays: use jax.numpy instead of float, int and math",
    "NonConcreteBooleanIndexError": "use jnp.where instead of indexing with a boolean mask",
}
_READ_ONLY_HINT = (
    "set the state in reset, apply forces through the actuators, and return task state from next_memory"
)


class ReadOnlyError(Exception):
    """A task method tried to modify its read-only `data`."""


@contextlib.contextmanager
def wrap_user_errors(subject: str, hint: str = "fix the error", is_task: bool = False) -> Iterator[None]:
    """Re-raise an exception as an `InputError` whose message starts with `subject` and ends with a hint."""
    try:
        yield
    except InputError:
        raise
    except rwtq_envs.MissingModelError as error:
        raise InputError(str(error)) from error
    except Exception as error:
        error_type, location = type(error).__name__, find_exception_location(error)
        if error_type in _TRACER_ERROR_HINTS:
            message = f"cannot be traced by JAX{location}; {_TRACER_ERROR_HINTS[error_type]}"
        elif isinstance(error, ReadOnlyError):
            message = f"failed{location} because {error}; {_READ_ONLY_HINT}"
        elif "JAX arrays are immutable" in str(error):
            hint = "x.at[i].set(y) returns an updated copy"
            hint += f". Since data is read-only, {_READ_ONLY_HINT}" if is_task else ""
            message = f"assigns to an element of an immutable array{location}; {hint}"
        else:
            cause = " ".join(str(error).split())[:300].rstrip(".")
            message = f"failed{location} ({error_type}: {cause}); {hint}"
        raise InputError(f"{subject} {message}") from error
