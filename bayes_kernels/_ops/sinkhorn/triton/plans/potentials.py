"""The arithmetic of plans with any sums, on a tile (matrices, rows, columns).

The plan is `a_i b_j Q_ij`, where `Q_ij = 2^E_ij f_i g_j`, so a sum of 0 leaves f and g finite. They
are held as a whole exponent and a mantissa. Each step takes its lines' maxima off, so no sum
underflows however unequal a and b are, and no logarithm is rounded.

E comes from D, half of `x - r - c` as in ../tiles.py, but c ignores the rows whose sum is 0. After
the first iteration, columns whose sum is 0 drop out, and a row that peaked in one is left
arbitrarily far down. From then on E is therefore taken from D less the row's `offset`.

The gradient of a sum is the total of its line's *adjoints*, one for each iteration. An adjoint may
be as large as 1 / sum, and its product with the sum may underflow. It is held times a power of two
near the sum's square root, which keeps both ends in range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.tiles import LOG2_E, Item, Pair
from bayes_kernels._runtime.triton_parts import INF

# The sides, named by the axis of a tile that numbers their lines. The other axis is 3 - SIDE.
ROWS, COLUMNS = tl.constexpr(1), tl.constexpr(2)
# Only lines whose sum is 0 reach these bounds, which keep their derivatives finite.
_HIGHEST_EXPONENT = tl.constexpr(2.0**16)
_STEEPEST = tl.constexpr(100.0)
_LARGEST_TERM = tl.constexpr(2.0**100)


class Scale(NamedTuple):
    """mantissa * 2^shift. The shift is a whole number, or -inf for 0. NaN is in the mantissa."""

    shift: Any
    mantissa: Any


class Lines(NamedTuple):
    """Rows or columns after one of their steps."""

    sums: Any  # a or b
    potential: Scale  # f or g, which is 0 for a line with nothing to scale


@triton.jit
def target_sums(given: tl.tensor, item: Item, line: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """From contiguous sums or None, with 0 outside the block."""
    inside = line < (item.rows if SIDE == ROWS else item.columns)
    if given is not None:
        own = given + item.matrix * (item.r if SIDE == ROWS else item.c)
        sums = tl.load(own + line, mask=inside, other=0.0)
    elif SIDE == ROWS:
        share = tl.div_rn(item.columns.to(tl.float32), item.rows.to(tl.float32))
        sums = tl.where(inside, share, 0.0)
    else:
        sums = inside.to(tl.float32)
    return sums


@triton.jit
def counted(count: tl.tensor, n_iters: tl.tensor) -> tl.tensor:
    """The iterations that the forward pass took. They index scratch, so they are not trusted."""
    return tl.minimum(tl.maximum(tl.load(count).to(tl.int32), 1), n_iters)


@triton.jit
def column_peaks(x: Pair, a: tl.tensor) -> Pair:
    return tiles.highest(Pair(tl.where(a == 0, -INF, x.high), tl.where(a == 0, 0.0, x.low)), 1)


@triton.jit
def row_offsets(d: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(b == 0, -INF, d), 2, keep_dims=True)


@triton.jit
def exponents(d: tl.tensor, offset: tl.tensor, t: tl.tensor, rate: tl.tuple) -> tl.tensor:
    """E in iteration t. Equal sums have no offset. `rate` is the factors of 2 log2(e) / tau."""
    if offset is None:
        e = d * rate[0] * rate[1]
    else:
        e = (d - tl.where(t > 1, tiles.finite_peak(offset), 0.0)) * rate[0] * rate[1]
        e = _at_most(e, _HIGHEST_EXPONENT)
    return e


@triton.jit
def first_potential(c: Pair, rate: tl.tuple) -> Scale:
    """The g that undoes c. The first row step takes it with sums of 1."""
    exponent = tl.maximum(tiles.finite_peak(c.high) * rate[0] * rate[1], -_HIGHEST_EXPONENT)
    shift = tl.ceil(exponent)
    return Scale(shift, tl.exp2(exponent - shift))


@triton.jit
def line_totals(e: tl.tensor, other: Lines, SIDE: tl.constexpr) -> Scale:
    """For a row, the sum of 2^E_ij b_j g_j."""
    weights = _weighted(other)
    top = tl.ceil(tl.max(e + weights.shift, 3 - SIDE, keep_dims=True))
    terms = tl.exp2(e + (weights.shift - tiles.finite_peak(top))) * weights.mantissa
    return Scale(top, tl.sum(terms, 3 - SIDE, keep_dims=True))


@triton.jit
def added(x: Scale, y: Scale) -> Scale:
    top = tl.maximum(x.shift, y.shift)
    return Scale(top, _under(x, top) + _under(y, top))


@triton.jit
def summed(x: Scale, AXIS: tl.constexpr) -> Scale:
    top = tl.max(x.shift, AXIS, keep_dims=True)
    return Scale(top, tl.sum(_under(x, top), AXIS, keep_dims=True))


@triton.jit
def inverse(total: Scale) -> Scale:
    """The potential that gives a line its sum."""
    own = _split(total.mantissa)
    shift = tl.where(total.mantissa == 0, -INF, -(total.shift + own.shift))
    return Scale(shift, 1.0 / own.mantissa)


@triton.jit
def row_errors(
    rows: Lines, total: Scale, offset: tl.tensor, t: tl.tensor, rate: tl.tuple
) -> tl.tensor:
    """After iteration t, from the totals of the next. As bits, of which NaN's are the largest."""
    weights = _weighted(rows)
    shift = weights.shift + total.shift
    if offset is not None:  # the totals have it off already
        lift = tl.minimum(tiles.finite_peak(offset), 0.0) * rate[0] * rate[1]
        shift += tl.where(t == 1, lift, 0.0)
    error = tl.exp2(shift) * (weights.mantissa * total.mantissa) - rows.sums
    return error.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest_error(errors: tl.tensor) -> tl.tensor:
    return tl.max(errors, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def plan(e: tl.tensor, rows: Lines, columns: Lines, LOG: tl.constexpr) -> tl.tensor:
    if LOG:
        u, v = _weighted(rows), _weighted(columns)
        out = ((e + (u.shift + v.shift)) + (tl.log2(u.mantissa) + tl.log2(v.mantissa))) / LOG2_E
    else:
        out = _shared_out(e, columns, rows, columns.sums)
    return out


@triton.jit
def direct_gradient(
    upstream: tl.tensor, d: tl.tensor, e: tl.tensor, rows: Lines, columns: Lines, LOG: tl.constexpr
) -> tl.tensor:
    """That of the plan's logarithm, which is that of scores / tau if the potentials stay."""
    if LOG:
        grad = _where_finite(upstream, d, rows, columns)
    else:
        grad = upstream * plan(e, rows, columns, False)
    return grad


@triton.jit
def direct_adjoints(
    upstream: tl.tensor, d: tl.tensor, e: tl.tensor, own: Lines, other: Lines,
    SIDE: tl.constexpr, LOG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What a line owes to the result itself."""
    if LOG:
        total = tl.sum(_where_finite(upstream, d, own, other), 3 - SIDE, keep_dims=True)
        adjoints = total / tl.where(own.sums == 0, 1.0, _value(_over_root(own.sums)))
    else:
        adjoints = _gathered(e, own, _weighted(other), upstream, SIDE)
    return adjoints


@triton.jit
def step_adjoints(
    e: tl.tensor, own: Lines, other: Lines, adjoints: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Takes the other side's adjoints back through the step that made its potentials."""
    return -_gathered(e, own, _times(other.potential, _over_root(other.sums)), adjoints, SIDE)


@triton.jit
def iteration_gradient(
    e: tl.tensor, before: Lines, rows: Lines, columns: Lines,
    row_adjoints: tl.tensor, column_adjoints: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """What an iteration adds to the gradient of scores / tau. Its row step saw `before`."""
    by_rows = _shared_out(e, rows, before, _value(_over_root(rows.sums)) * row_adjoints)
    amounts = _value(_over_root(columns.sums)) * column_adjoints
    return -(by_rows + _shared_out(e, columns, rows, amounts))


@triton.jit
def gradient_of_sums(sums: tl.tensor, adjoints: tl.tensor) -> tl.tensor:
    return adjoints * tl.exp2(-_root(sums))


@triton.jit
def _shared_out(e: tl.tensor, own: Lines, other: Lines, amounts: tl.tensor) -> tl.tensor:
    """Each line's amount, in the proportions that the line's step left."""
    weights = _weighted(other)
    shares = _power(e + (own.potential.shift + weights.shift)) * weights.mantissa
    return shares * (own.potential.mantissa * amounts)


@triton.jit
def _gathered(
    e: tl.tensor, own: Lines, weights: Scale, values: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """For a row, the sum of 2^E_ij f_i weights_j values_ij, in the unit of its adjoints."""
    shift = own.potential.shift + _root(own.sums)
    terms = _power(e + (shift + weights.shift)) * (weights.mantissa * values)
    terms = tl.clamp(terms, -_LARGEST_TERM, _LARGEST_TERM, propagate_nan=tl.PropagateNan.ALL)
    return own.potential.mantissa * tl.sum(terms, 3 - SIDE, keep_dims=True)


@triton.jit
def _where_finite(upstream: tl.tensor, d: tl.tensor, own: Lines, other: Lines) -> tl.tensor:
    return tl.where((d == -INF) | (own.sums == 0) | (other.sums == 0), 0.0, upstream)


@triton.jit
def _split(x: tl.tensor) -> Scale:
    """Of a number from 0 up, which may be subnormal."""
    tiny = x < 2.0**-64
    shift, mantissa = tiles.absorb(tl.where(tiny, -64.0, 0.0), tl.where(tiny, x * 2.0**64, x))
    return Scale(tl.where(x == 0, -INF, shift), tl.where(x < INF, mantissa, x))


@triton.jit
def _root(sums: tl.tensor) -> tl.tensor:
    """The exponent of the adjoints' factor."""
    return tl.where(sums == 0, 0.0, tl.floor(0.5 * _split(sums).shift))


@triton.jit
def _over_root(sums: tl.tensor) -> Scale:
    whole = _split(sums)
    return Scale(whole.shift - _root(sums), whole.mantissa)


@triton.jit
def _weighted(lines: Lines) -> Scale:
    return _times(lines.potential, _split(lines.sums))


@triton.jit
def _times(x: Scale, y: Scale) -> Scale:
    return Scale(x.shift + y.shift, x.mantissa * y.mantissa)


@triton.jit
def _value(x: Scale) -> tl.tensor:
    return x.mantissa * tl.exp2(x.shift)


@triton.jit
def _under(x: Scale, top: tl.tensor) -> tl.tensor:
    return x.mantissa * tl.exp2(x.shift - tiles.finite_peak(top))


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(_at_most(exponent, _STEEPEST))


@triton.jit
def _at_most(x: tl.tensor, most: tl.constexpr) -> tl.tensor:
    return tl.minimum(x, most, propagate_nan=tl.PropagateNan.ALL)
