"""The slow, plain interpreter that defines what a program means."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _compat
from .dtypes import DType
from .ops import OPS, REDUCTIONS
from .program import Program, Value
from .sizes import evaluate, evaluate_all


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def interpret(program: Program, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """Run a program with torch ops. The arguments are left as they are."""
    results: list[Any] = []
    with torch.no_grad():
        for value in program.values:
            results.append(_compute(value, [results[a] for a in value.args], args, program.device))
        outputs = empty_outputs(program, args)
        for tensor, output in zip(outputs, program.outputs, strict=True):
            tensor.copy_(results[output.value])
    return outputs


def empty_outputs(program: Program, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.empty_strided(
            evaluate_all(program.values[output.value].shape, args),
            evaluate_all(output.strides, args),
            dtype=torch_dtype(program.values[output.value].dtype),
            device=program.device,
        )
        for output in program.outputs
    )


def multiply(left: torch.Tensor, right: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """A ``matmul`` value, through the vendor's BLAS."""
    # The graph already holds autocast's casts, and a backward may run inside an autocast block.
    with _compat.without_autocast():
        if bias is not None:
            return torch.addmm(bias, left, right)
        return torch.mm(left, right) if left.dim() == 2 else torch.matmul(left, right)


def _window(start: int, step: int, length: int) -> slice:
    return slice(start, start + length * step, step)


def _compute(value: Value, operands: list[Any], args: Sequence[Any], device: str) -> Any:
    shape = evaluate_all(value.shape, args)
    dtype = torch_dtype(value.dtype)

    def full(number: Any) -> torch.Tensor:
        widest = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=widest, device="cpu").to(dtype).to(device).expand(shape)

    match value.op:
        case "tensor" | "symbol":
            return args[value.attr[0]]
        case "scalar":
            number = args[value.attr[0]]
            return full(float(number) if dtype.is_floating_point else int(number))
        case "constant":
            return full(value.number)
        case "size":
            return full(evaluate(value.attr[0], args))
        case "iota":
            return torch.arange(shape[0], dtype=dtype, device=device)
        case "cast":
            return operands[0].to(dtype)
        case "bitcast":
            return operands[0].view(dtype)
        case "reshape":
            return operands[0].reshape(shape)
        case "expand":
            return operands[0].expand(shape)
        case "permute":
            return operands[0].permute(value.attr)
        case "slice":
            dim, start, step = evaluate_all(value.attr, args)
            if step < 0:
                return operands[0].index_select(
                    dim, start - torch.arange(shape[dim], device=device)
                )
            return operands[0][(slice(None),) * dim + (_window(start, step, shape[dim]),)]
        case "cat":
            return torch.cat(operands, value.attr[0])
        case "gather":
            return operands[0].gather(value.attr[0], operands[1].long())
        case "scatter":
            return operands[0].scatter(value.attr[0], operands[1].long(), operands[2])
        case "place":
            numbers, result = evaluate_all(value.attr, args), operands[0].clone()
            result[tuple(map(_window, numbers, numbers[len(shape) :], operands[1].shape))] = (
                operands[1]
            )
            return result
        case "matmul":
            return multiply(*operands)
    if value.op in REDUCTIONS:
        return REDUCTIONS[value.op].reference(operands[0], value.attr).to(dtype)
    reference = OPS[value.op].reference
    assert reference is not None, f"{value.op} exists only in bytecode"
    return reference(*operands)
