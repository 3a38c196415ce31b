"""The noise of ../noise.py, and its distributions, in float64."""

import triton
import triton.language as tl

from bayes_kernels._runtime.triton_parts import seed_of

# Rational fits of the normal quantile, highest power first (Wichura, 1988, algorithm AS 241).
_CENTRAL_ABOVE = tl.constexpr((
    2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
    13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665,
))  # fmt: skip
_CENTRAL_BELOW = tl.constexpr((
    5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
    5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0,
))  # fmt: skip
_TAIL_ABOVE = tl.constexpr((
    0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
    3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835,
))  # fmt: skip
_TAIL_BELOW = tl.constexpr((
    1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
    0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0,
))  # fmt: skip


@triton.jit
def saved_word(key: tl.tensor) -> tl.tensor:
    place = tl.arange(0, 4)
    whole = tl.floor(tl.load(key + place).to(tl.float32) + 0.5).to(tl.int32)
    return tl.sum(whole << 8 * place).to(tl.uint32)


@triton.jit
def fixed_word(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One index further into the fixed noise. Stored models rely on these exact values."""
    x = word + tl.cast(index, tl.uint32) * 0x61C88647
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def fresh_word(key: tl.tensor, m: tl.tensor, rank: tl.tensor) -> tl.tensor:
    zero = 0 * rank
    w0, w1, w2, w3 = tl.philox(seed_of(key), rank >> 2, m + zero, zero, zero)
    odd = (rank & 1) != 0
    return tl.where((rank & 2) != 0, tl.where(odd, w3, w2), tl.where(odd, w1, w0))


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return (word.to(tl.float64) + 0.5) * 2.0**-32


@triton.jit
def gumbel(word: tl.tensor) -> tl.tensor:
    return (-tl.log(-tl.log(_uniform(word)))).to(tl.float32)


@triton.jit
def _polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(x)
    for power in tl.static_range(8):
        total = total * x + tl.full((), COEFFICIENTS[power], tl.float64)
    return total


@triton.jit
def normal(word: tl.tensor) -> tl.tensor:
    u = _uniform(word)
    centred = u - 0.5
    x = tl.full((), 0.180625, tl.float64) - centred * centred
    central = centred * _polynomial(x, _CENTRAL_ABOVE) / _polynomial(x, _CENTRAL_BELOW)
    x = tl.sqrt(-tl.log(tl.minimum(u, 1 - u))) - tl.full((), 1.6, tl.float64)
    tail = _polynomial(x, _TAIL_ABOVE) / _polynomial(x, _TAIL_BELOW)
    return tl.where(tl.abs(centred) <= 0.425, central, tl.where(centred < 0, -tail, tail))
