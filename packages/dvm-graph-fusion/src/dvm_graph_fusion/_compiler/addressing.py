"""Where a kernel's loop axes land in a tensor, and how views move that place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._ir.sizes import Shape, Size, at_most, contiguous_strides, exact_quotient


class Form(NamedTuple):
    """``offset + sum(coefficient * axis)``: a position along one dim."""

    terms: tuple[tuple[int, Size], ...] = ()
    offset: Size = 0
    is_flipped: bool = False
    """Only then can a coefficient be negative. A size such as ``n - 1`` does not show its sign."""

    def magnitude(self, coefficient: Size) -> Size:
        if not self.is_flipped or at_most(0, coefficient):
            return coefficient
        if at_most(coefficient, 0):
            return 0 - coefficient
        raise NotAffineError


Index = tuple[Form, ...]
ORIGIN = Form()


class AxisMustSplitError(Exception):
    """A reshape needs ``axis`` as two axes, the inner one of size ``inner``."""

    def __init__(self, axis: int, inner: Size) -> None:
        self.axis, self.inner = axis, inner


class NotAffineError(Exception):
    """No split of the axes can express a reshape."""


def along(axis: int) -> Form:
    return Form(((axis, 1),))


def combine(forms: Sequence[Form], weights: Sequence[Size], offset: Size = 0) -> Form:
    """``offset + sum(form * weight)``."""
    terms: dict[int, Size] = {}
    for form, weight in zip(forms, weights, strict=True):
        offset = offset + form.offset * weight
        for axis, coefficient in form.terms:
            terms[axis] = terms.get(axis, 0) + coefficient * weight
    kept = tuple(sorted(term for term in terms.items() if term[1] != 0))
    is_flipped = -1 in weights or any(form.is_flipped for form in forms)
    return Form(kept, offset, is_flipped and bool(kept))


def substitute(index: Index, forms: Mapping[int, Form]) -> Index:
    """The index with some axes replaced by forms."""
    substituted = []
    for form in index:
        parts = [forms.get(axis, along(axis)) for axis, _ in form.terms]
        new = combine(parts, [coefficient for _, coefficient in form.terms], form.offset)
        substituted.append(new._replace(is_flipped=True) if form.is_flipped and new.terms else new)
    return tuple(substituted)


def axes_of(index: Sequence[Form]) -> frozenset[int]:
    return frozenset(axis for form in index for axis, _ in form.terms)


def span(form: Form, sizes: Sequence[Size]) -> tuple[Size, Size]:
    """Its least and its greatest position."""
    first = last = form.offset
    for axis, coefficient in form.terms:
        reach = form.magnitude(coefficient) * (sizes[axis] - 1)
        if form.magnitude(coefficient) == coefficient:
            last = last + reach
        else:
            first = first - reach
    return first, last


def broadcast(index: Index, shape: Shape) -> Index:
    """The index into an operand of ``shape`` that was broadcast."""
    aligned = index[len(index) - len(shape) :]
    return tuple([ORIGIN if n == 1 else form for form, n in zip(aligned, shape, strict=True)])


def reshape(index: Index, shape: Shape, new_shape: Shape, sizes: Sequence[Size]) -> Index:
    """The index of the same element under another shape. ``sizes`` are those of the axes."""
    old = [(form, size) for form, size in zip(index, shape, strict=True) if size != 1]
    new = [size for size in new_shape if size != 1]
    # Dims that both shapes share need no proof.
    front: list[Form] = []
    back: list[Form] = []
    while old and new and old[-1][1] == new[-1]:
        back.insert(0, old.pop()[0])
        new.pop()
    while old and new and old[0][1] == new[0]:
        front.append(old.pop(0)[0])
        new.pop(0)
    if new:
        linear = combine([form for form, _ in old], contiguous_strides([size for _, size in old]))
        for size in reversed(new[1:]):
            linear, remainder = _divide(linear, size, sizes)
            back.insert(0, remainder)
        front.append(linear)
    forms = iter(front + back)
    return tuple([ORIGIN if size == 1 else next(forms) for size in new_shape])


def _divide(form: Form, divisor: Size, sizes: Sequence[Size]) -> tuple[Form, Form]:
    """Quotient and remainder, as forms."""
    high, low = [], []
    for axis, coefficient in form.terms:
        if (quotient := exact_quotient(coefficient, divisor)) is not None:
            high.append((axis, quotient))
            continue
        inner = exact_quotient(divisor, form.magnitude(coefficient))
        if inner is not None and exact_quotient(sizes[axis], inner) not in (None, 1):
            raise AxisMustSplitError(axis, inner)
        low.append((axis, coefficient))
    if isinstance(form.offset, int) and isinstance(divisor, int):
        high_offset: Size = form.offset // divisor
    else:
        high_offset = exact_quotient(form.offset, divisor) or 0
    remainder = Form(tuple(low), form.offset - high_offset * divisor, form.is_flipped)
    first, last = span(remainder, sizes)
    if not (at_most(0, first) and at_most(last + 1, divisor)):
        raise NotAffineError
    return Form(tuple(high), high_offset, form.is_flipped), remainder
