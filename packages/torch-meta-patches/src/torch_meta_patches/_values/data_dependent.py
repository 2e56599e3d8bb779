"""Ops that cannot finish without their inputs' values: reads, and data-dependent shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat import Op, aten, short_name, unobserved
from .._dispatch.interception import Arguments, Keywords, Proceed, arguments_by_name
from . import twins
from .assumptions import BALANCED, DISTINCT, FINITE, NONZERO, announce
from .deferred_ops import record
from .twins import UnavailableError

_MASK_DTYPES = (torch.bool, torch.uint8)


class Request(NamedTuple):
    op: Op
    args: Arguments
    kwargs: Keywords
    proceed: Proceed
    limit: int

    def run_on_meta(self, args: Arguments | None = None) -> Any:
        result = self.proceed(args or self.args, self.kwargs)
        record(self.op, self.args, self.kwargs, result, self.limit)
        return result


class Values(NamedTuple):
    tensor: torch.Tensor
    assumptions: frozenset[str] = frozenset()


def peek(tensor: torch.Tensor) -> Values | None:
    """A tensor's values on the CPU, if we have them. The user is told nothing."""
    with unobserved():
        if not tensor.is_meta:
            return Values(tensor.detach().to("cpu", copy=True))
        view = twins.view_of(tensor)
        try:
            return None if view is None else Values(view.read(), view.twin.step.assumptions)
        except UnavailableError:
            return None


def _demand(op: Op, tensor: torch.Tensor, otherwise: str = NONZERO, period: int = 1) -> Values:
    """The values, with every assumption behind them announced."""
    values = peek(tensor)
    if values is None:
        with unobserved():
            if otherwise == NONZERO:
                made_up = torch.ones((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            else:
                made_up = torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
                made_up = (made_up if otherwise == DISTINCT else made_up % period).to(tensor.dtype)
        values = Values(made_up, frozenset([otherwise]))
    for assumption in sorted(values.assumptions):
        announce(op, assumption)
    return values


def _count_nonzero(values: torch.Tensor) -> int:
    """Masks are often small tensors expanded to a huge shape, so count each element once."""
    with unobserved():
        repeated = [step == 0 for step in values.stride()]
        distinct = values[tuple(slice(0, 1) if flag else slice(None) for flag in repeated)]
        copies = math.prod(size for size, flag in zip(values.shape, repeated, strict=True) if flag)
        return int(torch.count_nonzero(distinct)) * copies


def _read(request: Request) -> Any:
    op, args = request.op, request.args
    if op is aten.equal.default and args[0].shape != args[1].shape:
        return False
    real = [_demand(op, arg).tensor if isinstance(arg, torch.Tensor) else arg for arg in args]
    with unobserved():
        return op(*real, **request.kwargs)


def _copy(request: Request) -> Any:
    op, args = request.op, list(request.args)
    position = 1 if op is aten.copy_.default else 0
    source = args[position]
    destination = args[0].device if position else request.kwargs.get("device")
    leaves_meta = destination is not None and destination.type != "meta"
    if not (leaves_meta and isinstance(source, torch.Tensor) and source.is_meta):
        return request.run_on_meta()
    if twins.is_weight(source) or (source.numel() > request.limit and peek(source) is None):
        return request.proceed(request.args, request.kwargs)  # Stock refuses: invent no weights.
    args[position] = _demand(op, source).tensor
    with unobserved():
        return op(*args, **request.kwargs)


def _nonzero(request: Request) -> torch.Tensor:
    values = _demand(request.op, request.args[0])
    count, dims = _count_nonzero(values.tensor), values.tensor.dim()
    result = request.kwargs.get("out")
    if result is None:
        result = torch.empty_strided((count, dims), (1, count), dtype=torch.long, device="meta")
    else:
        twins.forget(result.resize_(count, dims))
    if result.numel() <= request.limit and result.nbytes == result.untyped_storage().nbytes():
        twins.attach_values(result, values.tensor.nonzero, values.assumptions)
    return result


def _index(request: Request) -> torch.Tensor:
    source, indices = request.args
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASK_DTYPES:
            positions.append(index)
            continue
        start = len(positions)
        if index.shape != source.shape[start : start + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(source.shape)} at index {start}"
            )
        count = _count_nonzero(_demand(request.op, index).tensor)
        positions += [torch.empty(count, dtype=torch.long, device="meta")] * index.dim()
    return request.run_on_meta((source, positions))


def _masked_select(request: Request) -> torch.Tensor:
    source, mask = request.args
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    shape = torch.broadcast_shapes(source.shape, mask.shape)
    values = _demand(request.op, mask).tensor
    with unobserved():
        count = _count_nonzero(values.expand(shape))
    result = source.new_empty(count)
    record(request.op, request.args, request.kwargs, result, request.limit)
    return result


def _shaped_by_first_argument(request: Request) -> Any:
    """bincount, unique and repeat_interleave: run them on the CPU and move the results."""
    op, (first, *rest) = request.op, request.args
    name, named = short_name(op), arguments_by_name(op, request.args, request.kwargs)
    if named.get("output_size") is not None:
        return request.run_on_meta()
    otherwise = {"bincount": BALANCED, "repeat_interleave": NONZERO}.get(name, DISTINCT)
    values = _demand(op, first, otherwise, period=max(named.get("minlength", 1), 1))
    assumptions, results_known = values.assumptions, True
    with unobserved():
        if (weights := named.get("weights")) is not None:
            known = peek(weights)
            results_known = known is not None
            rest[0] = known.tensor if known else torch.zeros_like(weights, device="cpu")
            assumptions |= known.assumptions if known else frozenset()
        real = op(values.tensor, *rest, **request.kwargs)

    def to_meta(output: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(output, device="meta")
        if results_known and output.numel() <= request.limit:
            twins.attach_values(result, lambda: output, assumptions)
        return result

    return tuple(map(to_meta, real)) if isinstance(real, tuple) else to_meta(real)


def _ctc_loss(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """Its table of alignments is as wide as the longest target."""
    log_probs, _, _, target_lengths, *_ = request.args
    lengths = _demand(request.op, target_lengths).tensor
    with unobserved():
        longest = int(lengths.max())
    frames, batch, _ = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, frames, 2 * longest + 1)


def _masked_fill(request: Request) -> torch.Tensor:
    """A device takes its value from a CPU scalar too, which the meta kernel refuses."""
    source, mask, value = request.args
    is_scalar = source.is_meta and value.dim() == 0
    return request.run_on_meta((source, mask, value.to("meta") if is_scalar else value))


def _unscale_gradients(request: Request) -> None:
    """``GradScaler``'s check. Finite gradients leave its flag as it was, so the step is taken."""
    gradients, found_inf, _ = request.args
    flag = peek(found_inf)
    for tensor in (*gradients, found_inf):
        twins.forget(tensor)
    if flag is not None:
        twins.attach_values(found_inf, lambda: flag.tensor, flag.assumptions | {FINITE})


def _update_scale(request: Request) -> torch.Tensor:
    """It has no meta kernel. Where its inputs are known, the CPU's works out the new scale."""
    record(request.op, request.args, request.kwargs, request.args[0], request.limit)
    return request.args[0]


HANDLERS: dict[Op, Callable[[Request], Any]] = {
    aten._local_scalar_dense.default: _read,
    aten.equal.default: _read,
    aten.allclose.default: _read,
    aten._to_copy.default: _copy,
    aten.copy_.default: _copy,
    aten.nonzero.default: _nonzero,
    aten.nonzero.out: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_fill.Tensor: _masked_fill,
    aten.masked_select.default: _masked_select,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.Tensor: lambda request: torch.empty_like(request.args[1]),
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale_gradients,
    aten._amp_update_scale_.default: _update_scale,
    aten.bincount.default: _shaped_by_first_argument,
    aten.repeat_interleave.Tensor: _shaped_by_first_argument,
    aten._unique.default: _shaped_by_first_argument,
    aten._unique2.default: _shaped_by_first_argument,
    aten.unique_dim.default: _shaped_by_first_argument,
    aten.unique_consecutive.default: _shaped_by_first_argument,
    aten.unique_dim_consecutive.default: _shaped_by_first_argument,
}
