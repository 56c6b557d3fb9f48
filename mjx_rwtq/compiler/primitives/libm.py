"""Elementary and special functions in float32 arithmetic, named as in C's libm.

No math library serves both SIMD lanes and GPU threads, so these are written in JAX and inlined. Each
elementary function does a range reduction and then sums a Taylor series, and is accurate to a few ULP.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

# Cody-Waite splits: the terms have so few bits that their products with an integer are exact.
_HALF_PI = (1.5703125, 4.837512969970703125e-4, math.pi / 2 - 1.5703125 - 4.837512969970703125e-4)
_LOG_TWO = (0.693359375, math.log(2) - 0.693359375)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LARGE_ANGLE = 8192  # Up to this angle, reduction with `_HALF_PI` is accurate enough.
# The fractional bits of 2 / pi, preceded by a zero word for angles below 2 ** 24.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041)
# fmt: off
_ERF_INV_CENTRAL = (1.50140941, 0.246640727, -4.17768164e-3, -1.25372503e-3, 2.1858087e-4,
                    -4.39150654e-6, -3.5233877e-6, 3.43273939e-7, 2.81022636e-8)
_ERF_INV_TAIL = (2.83297682, 1.00167406, 9.43887047e-3, -7.6224613e-3, 5.73950773e-3,
                 -3.67342844e-3, 1.34934322e-3, 1.00950558e-4, -2.00214257e-4)
# A least-squares fit of log(erfc(x) * exp(x * x) / t) in t - 1 / 2, for t = 1 / (1 + x / 2).
_ERFC_COEFFICIENTS = (-0.671794089, 1.34528566, 0.189373285, -0.375079101, -0.157933235,
                      0.279802339, 0.112259856, -0.268182288, -0.0447612494, 0.172055952)
# fmt: on
_STIRLING_SHIFT = 6  # For arguments above this, the first terms of Stirling's series suffice.


def _horner(x: Array, coefficients: Sequence[float]) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduce_range(x: Array, period_terms: Sequence[float]) -> tuple[Array, Array]:
    """Split `x` into an integer number of periods and a remainder. The period is `sum(period_terms)`."""
    count = jnp.rint(x * (1 / sum(period_terms)))
    for term in period_terms:
        x = x - count * term
    return count.astype(jnp.int32), x


def _reduce_small_angle(x: Array) -> tuple[Array, Array]:
    """Reduce with six correct decimals up to 10,000. For larger `x`, the sine still lies in [-1, 1]."""
    quadrant, r = _reduce_range(x, _HALF_PI)
    return quadrant, jnp.where(abs(r) > 1, 0, r)


def _reduce_any_angle(x: Array) -> tuple[Array, Array]:
    """Apply Payne-Hanek reduction, which multiplies by only the 64 bits of 2 / pi that affect the result."""
    bits = lax.bitcast_convert_type(abs(x), jnp.uint32)
    mantissa = bits & (2**_MANTISSA_BITS - 1) | 2**_MANTISSA_BITS
    bit_offset = (bits >> _MANTISSA_BITS) - (_EXPONENT_BIAS + _MANTISSA_BITS + 2 - 32)
    words = [
        lax.select_n(bit_offset >> 5, *(jnp.full_like(bits, word) for word in _TWO_OVER_PI[k : k + 5]))
        for k in range(3)
    ]
    high, low = (a << (bit_offset & 31) | b >> 32 - (bit_offset & 31) for a, b in itertools.pairwise(words))
    carry = (mantissa >> 16) * (low >> 16) + ((mantissa >> 16) * (low & 0xFFFF) >> 16)
    carry += (mantissa & 0xFFFF) * (low >> 16) >> 16
    turns = (mantissa * high + carry).astype(jnp.int32)  # In units of 2 ** -32.
    turns = jnp.where(x < 0, -turns, turns)
    r = (turns << 2).astype(jnp.float32) * (math.pi / 2**33)
    is_large = (abs(x) > _LARGE_ANGLE) & jnp.isfinite(x)
    quadrant, small_remainder = _reduce_range(x, _HALF_PI)
    quadrant = jnp.where(is_large, turns + 2**29 >> 30, quadrant)
    return quadrant, jnp.where(is_large, r, jnp.where(x == 0, x, small_remainder))


def _evaluate_sine(quadrant: Array, r: Array, quadrant_offset: int) -> Array:
    quadrant += quadrant_offset
    odd = r * _horner(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    even = _horner(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    magnitude = jnp.where(quadrant & 1 == 0, odd, even)
    return jnp.where(quadrant & 2 == 0, magnitude, -magnitude)


def _make_trigonometry(reduce_fn: Callable[[Array], tuple[Array, Array]]) -> dict[str, Callable[..., Array]]:
    return {
        "sin": lambda x: _evaluate_sine(*reduce_fn(x), 0),
        "cos": lambda x: _evaluate_sine(*reduce_fn(x), 1),
        "tan": lambda x: _evaluate_sine(*reduce_fn(x), 0) / _evaluate_sine(*reduce_fn(x), 1),
    }


def _reduce_half_turns(x: Array) -> tuple[Array, Array]:
    x = x - 2 * jnp.rint(x / 2)
    quadrant = jnp.rint(2 * x)
    return quadrant.astype(jnp.int32), (x - quadrant / 2) * math.pi


def _atan2(y: Array, x: Array) -> Array:
    small, large = jnp.minimum(abs(x), abs(y)), jnp.maximum(abs(x), abs(y))
    t = jnp.where(large == 0, 0, jnp.where(small == large, 1, small / large))
    is_above_pi_8 = t > math.tan(math.pi / 8)
    t = jnp.where(is_above_pi_8, (t - 1) / (t + 1), t)
    angle = t * _horner(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    angle = jnp.where(is_above_pi_8, angle + math.pi / 4, angle)
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = jnp.where(jnp.signbit(x), math.pi - angle, angle)
    return jnp.where(jnp.signbit(y), -angle, angle)


def _exp2_int(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS, jnp.float32)


def _expm1_near_zero(x: Array) -> Array:
    return x * _horner(x, [1 / math.factorial(k) for k in range(1, 9)])


def _ldexp(x: Array, exponent: Array) -> Array:
    half = exponent >> 1  # With two factors, only the result can overflow or underflow.
    return x * _exp2_int(half) * _exp2_int(exponent - half)


def _exp(x: Array, exponent_offset: int = 0) -> Array:
    exponent, r = _reduce_range(jnp.clip(x, -110, 90), _LOG_TWO)
    return _ldexp(1 + _expm1_near_zero(r), exponent + exponent_offset)


def _exp2(x: Array) -> Array:
    x = jnp.clip(x, -160, 130)
    return _ldexp(1 + _expm1_near_zero((x - jnp.rint(x)) * math.log(2)), jnp.rint(x).astype(jnp.int32))


def _expm1(x: Array) -> Array:
    return jnp.where(abs(x) < 0.35, _expm1_near_zero(x), _exp(x) - 1)


def _log1p_near_zero(x: Array) -> Array:
    s = x / (x + 2)
    return s * _horner(s * s, [2 / (2 * k + 1) for k in range(5)])


def _log(x: Array, log_two: float = math.log(2)) -> Array:
    """Return the logarithm of `x` in the base for which the logarithm of 2 is `log_two`."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    sqrt_half = lax.bitcast_convert_type(jnp.float32(math.sqrt(0.5)), jnp.int32)
    exponent = (bits - sqrt_half) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float32)
    logarithm = exponent * log_two + _log1p_near_zero(mantissa - 1) * (log_two / math.log(2))
    logarithm = jnp.where(x == jnp.inf, x, logarithm)
    return jnp.where(x > 0, logarithm, jnp.where(x == 0, -jnp.inf, jnp.nan))


def _tanh(x: Array) -> Array:
    expm1 = _expm1(2 * jnp.clip(x, -10, 10))
    return expm1 / (expm1 + 2)


def _sinh(x: Array) -> Array:
    small = x * _horner(x * x, [1 / math.factorial(2 * k + 1) for k in range(6)])
    return jnp.where(abs(x) < 1, small, _exp(x, -1) - _exp(-x, -1))


def _asinh(x: Array) -> Array:
    small = jnp.log1p(abs(x) + x * x / (1 + jnp.sqrt(1 + x * x)))
    return jnp.copysign(jnp.where(abs(x) > 1e4, _log(abs(x)) + math.log(2), small), x)


def _acosh(x: Array) -> Array:
    small = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x > 1e4, _log(x) + math.log(2), small)


def _cbrt(x: Array) -> Array:
    estimate = _exp(_log(abs(x)) / 3)
    root = estimate + (abs(x) / (estimate * estimate) - estimate) / 3  # A step of Newton's method.
    return jnp.where((x == 0) | jnp.isinf(x), x, jnp.copysign(root, x))


def power(x: Array, y: Array) -> Array:
    """Return `x ** y` for any `y`. The `pow` rule unrolls small constant integer exponents instead."""
    is_one = (y == 0) | (x == 1) | ((x == -1) & jnp.isinf(y))
    magnitude = jnp.where(is_one, 1, _exp2(y * _log(abs(x), log_two=1)))
    is_integer = jnp.floor(y) == y
    signed = jnp.where(jnp.signbit(x) & is_integer & (jnp.floor(y / 2) != y / 2), -magnitude, magnitude)
    return jnp.where((x < 0) & (x > -jnp.inf) & ~is_integer, jnp.nan, signed)


def round_half_away(x: Array) -> Array:
    truncated = jnp.floor(abs(x))
    return jnp.sign(x) * jnp.where(abs(x) - truncated >= 0.5, truncated + 1, truncated)


def _erfc(x: Array) -> Array:
    t = 1 / (1 + abs(x) / 2)
    tail = t * jnp.exp(_horner(t - 0.5, _ERFC_COEFFICIENTS)) * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    terms = [(-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(11)]
    return jnp.where(abs(x) < 1, x * _horner(x * x, terms), jnp.sign(x) * (1 - _erfc(abs(x))))


def _erf_inv(x: Array) -> Array:
    """Evaluate the two polynomials of Giles (2010), as XLA does."""
    w = -jnp.log((1 - x) * (1 + x))
    central = _horner(w - 2.5, _ERF_INV_CENTRAL)
    is_endpoint, is_central = abs(x) == 1, w < 5
    tail = _horner(jnp.sqrt(w) - 3, _ERF_INV_TAIL)
    return x * jnp.where(is_endpoint, jnp.inf, jnp.where(is_central, central, tail))


def _lgamma(x: Array) -> Array:
    positive = jnp.where(x > 0, x, 1 - x)
    is_small = positive < _STIRLING_SHIFT
    z = jnp.where(is_small, positive + _STIRLING_SHIFT, positive)
    correction = _horner(1 / (z * z), (1 / 12, -1 / 360, 1 / 1260)) / z + math.log(2 * math.pi) / 2
    result = (z - 0.5) * (jnp.log(z) - 1) - 0.5 + correction
    result -= jnp.where(is_small, jnp.log(math.prod(positive + k for k in range(_STIRLING_SHIFT))), 0)
    reflected = math.log(math.pi) - jnp.log(jnp.sin(math.pi * abs(x - jnp.rint(x)))) - result
    result = jnp.where((x == 1) | (x == 2), 0, jnp.where(x > 0, result, reflected))
    return jnp.where(jnp.isinf(x) | ((x <= 0) & (x == jnp.rint(x))), jnp.inf, result)


def _digamma(x: Array) -> Array:
    positive = jnp.where(x > 0, x, 1 - x)
    z = positive + _STIRLING_SHIFT
    result = jnp.log(z) - 0.5 / z - _horner(1 / (z * z), (0, 1 / 12, -1 / 120, 1 / 252))
    result -= sum(1 / (positive + k) for k in range(_STIRLING_SHIFT))
    reflected = jnp.where(x == jnp.rint(x), jnp.nan, result - math.pi / jnp.tan(math.pi * (x - jnp.rint(x))))
    return jnp.where(x > 0, result, reflected)


# Implementations of JAX primitives, by name. Identities hold for any dtype; approximations are for float32.
IDENTITIES: dict[str, Callable[..., Array]] = {
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "fmuladd": lambda a, b, c: a * b + c,
    "square": lambda x: x * x,
    "ceil": lambda x: -jnp.floor(-x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
}
APPROXIMATIONS: dict[str, Callable[..., Array]] = {
    **_make_trigonometry(_reduce_small_angle),
    **{f"{name}pi": function for name, function in _make_trigonometry(_reduce_half_turns).items()},
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, jnp.ones_like(x)),
    "asin": lambda x: _atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "atan2pi": lambda y, x: _atan2(y, x) / math.pi,
    "atanpi": lambda x: jnp.atan(x) / math.pi,
    "asinpi": lambda x: jnp.asin(x) / math.pi,
    "acospi": lambda x: jnp.acos(x) / math.pi,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _log(x, log_two=1),
    "log1p": lambda x: jnp.where(abs(x) < 0.3, _log1p_near_zero(x), _log(1 + x)),
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": lambda x: _exp(x, -1) + _exp(-x, -1),
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "asinh": _asinh,
    "acosh": _acosh,
    "cbrt": _cbrt,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "erf": _erf,
    "erfc": _erfc,
    "erf_inv": _erf_inv,
    "lgamma": _lgamma,
    "digamma": _digamma,
}
FULL_RANGE_TRIGONOMETRY = _make_trigonometry(_reduce_any_angle)
