"""The mean and the variance, for the norms and for ``var`` and ``std``.

A mean from one float32 sum is a few ulp off, which is all of the spread of a constant row. So it
only serves as a guess: the pass that sums the squared deviations also sums the deviations, and
that corrects both results. This is the corrected two-pass algorithm of Chan, Golub and LeVeque.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT32, DType
from ..._ir.ops import CANCELLED
from ..._ir.reference import torch_dtype
from ..._ir.sizes import Shape, product
from .long_rows import Pieces


class ScaledMoments(NamedTuple):
    mean: Term
    squares: Term
    """The sum of the squared deviations, of the values times ``scale``."""
    scale: Term
    """A power of two, which is 1 for values of an ordinary size."""


def moments(x: Term, dims: Sequence[int]) -> tuple[Term, Term, Term]:
    """The mean, the biased variance, and the values less the mean.

    The squares can overflow, as in eager's norms.
    """
    share = x.count(dims).apply("reciprocal")
    guess = (x * share).reduce("sum", dims)
    mean, squares = _corrected(guess, x - guess, dims, share)
    # Going on from the deviations lets a kernel drop the values, which saves registers.
    return mean, squares * share, x - guess - (mean - guess)


def moments_of_pieces(pieces: Pieces, shape: Shape) -> tuple[Term, Term]:
    """The mean and the biased variance, with that shape. The pieces are of equal length."""
    means, variances, _ = moments(pieces.term, pieces.inner)
    mean, between, _ = moments(means, pieces.outer)
    return mean.reshape(shape), (variances.mean(pieces.outer) + between).reshape(shape)


def sums_exactly(x: Term, dims: Sequence[int], dtype: DType) -> bool:
    """Whether float32 has the bits to spare for the sum of a constant row of this dtype."""
    count = product(x.shape[dim] for dim in dims)
    return dtype.is_reduced and isinstance(count, int) and count <= _exact_terms(dtype)


def plain_moments(x: Term, dims: Sequence[int], dtype: DType) -> tuple[Term, Term, Term]:
    """As ``moments``, with no correction, for values rounded to a dtype that ``sums_exactly``."""
    shrink = 1 / _exact_terms(dtype)  # a power of two, which keeps the sum in range
    mean = (x * shrink).reduce("sum", dims) / (x.count(dims) * shrink)
    centred = x - mean
    return mean, (centred * centred).mean(dims), centred


def _exact_terms(dtype: DType) -> float:
    return torch.finfo(torch_dtype(dtype)).eps / torch.finfo(torch.float32).eps


def scaled_moments(x: Term, dims: Sequence[int], at_any_scale: bool) -> ScaledMoments:
    """The squares of a constant row stay in range; with ``at_any_scale``, every row's do."""
    share = x.count(dims).apply("reciprocal")
    if x.dtype is not FLOAT32:  # Eager has no wider dtype to sum these in either.
        guess = (x * share).reduce("sum", dims)
        mean, squares = _corrected(guess, x - guess, dims, share)
        return ScaledMoments(mean, squares, x.builder.constant(1, x.dtype))
    peak = x.reduce("peak", dims) if at_any_scale else None
    guess = (x * share).reduce("sum", dims)
    # A small mean does not show that the values are small.
    scale = (peak or guess.apply("max_abs", 1)).apply("unit_scale")
    guess = guess * scale
    mean, squares = _corrected(guess, x * scale - guess, dims, share)
    return ScaledMoments(mean / scale, squares, scale)


def _corrected(
    guess: Term, deviations: Term, dims: Sequence[int], share: Term
) -> tuple[Term, Term]:
    total, squares = (term.reduce("sum", dims) for term in (deviations, deviations * deviations))
    mean = guess.apply("corrected_mean", total, share)
    if squares.dtype is FLOAT32:
        return mean, squares.apply("corrected_squares", total, share)
    # The same steps as that op, whose bound on the excess is float32's.
    excess = (total * share * total).apply("minimum", 2.0**1023)
    rest = squares - excess
    return mean, rest.apply("le", excess * CANCELLED).apply("where", 0, rest)
