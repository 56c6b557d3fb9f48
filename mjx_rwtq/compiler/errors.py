"""The error for a function that cannot be compiled, with the location in the user's source."""

from typing import Any

from mjx_rwtq.runtime.source_location import find_equation_location

_DESCRIPTIONS = {
    **dict.fromkeys(("eig", "eigh", "schur", "hessenberg", "tridiagonal"), "eigendecomposition"),
    **dict.fromkeys(("geqrf", "geqp3", "householder_product", "ormqr"), "QR decomposition"),
    **dict.fromkeys(("pure_callback", "io_callback"), "a callback to Python"),
    **dict.fromkeys(("debug_print", "debug_callback"), "jax.debug"),
    **dict.fromkeys(("complex", "real", "imag"), "complex numbers"),
    "svd": "singular value decomposition, which pinv and lstsq use",
    "fft": "Fourier transforms",
    "ffi_call": "a call to compiled code",
}


class UnsupportedError(Exception):
    """The function cannot be compiled into a kernel."""

    source_location = ""

    def __str__(self) -> str:
        return f"{self.source_location}, {self.args[0]}" if self.source_location else self.args[0]

    def record_location(self, equation: Any) -> None:
        """Record the innermost user frame. Call it for enclosing equations too: tracebacks end at a `jit`."""
        self.source_location = self.source_location or find_equation_location([equation]).lstrip()


def make_feature_error(feature: str) -> UnsupportedError:
    return UnsupportedError(f"kernels do not support {feature}")


def describe_primitive(name: str) -> str:
    return f"{_DESCRIPTIONS.get(name, 'the JAX primitive')} ('{name}')"
