"""Rewrites a program into the ops that DVM has, with as few reshapes among them as it can.

DVM ends a kernel at a reshape and copies the data, whereas the host reshapes an argument or a
result for nothing. So a reshape moves back to the arguments if it can. Otherwise it is put off,
and what follows is computed in the shape that the data already has.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..._ir.builder import Builder, Term
from ..._ir.ops import OPS, REDUCTIONS
from ..._ir.program import Program, Value
from ..._ir.sizes import Shape, Size, product
from .ops import COMPOSED

MAX_RECOMPUTED_DEPTH = 8

Operands = Sequence[tuple[Term, Shape]]
"""Each term has its value's elements in order, but maybe not the value's shape, which follows."""


def fold_batches(program: Program) -> Program:
    """Makes each product one of two matrices, or of two stacks of matrices."""

    def folded(builder: Builder, value: Value, operands: Operands) -> Term:
        terms = [term for term, _ in operands]
        shape = value.shape
        if value.op == "matmul":
            rank = min(len(terms[1].shape), 3)
            terms[:2] = [term.reshape(_folded(term.shape, rank)) for term in terms[:2]]
            shape = _folded(shape, rank)
        term = builder.add(value._replace(args=tuple(t.position for t in terms), shape=shape))
        return term.reshape(value.shape)

    return _mapped(program, folded)


def simplify(program: Program) -> Program:
    return _mapped(program, _rewritten)


def _mapped(program: Program, rewrite: Callable[[Builder, Value, Operands], Term]) -> Program:
    builder = Builder()
    terms: list[Term] = []
    for value in program.values:
        operands = [(terms[arg], program.values[arg].shape) for arg in value.args]
        terms.append(rewrite(builder, value, operands))
    outputs = []
    for output in program.outputs:
        term = terms[output.value].reshape(program.values[output.value].shape)
        outputs.append(output._replace(value=term.position))
    values, kept = builder.finish(outputs)
    return replace(program, values=values, outputs=kept)


def _folded(shape: Shape, rank: int) -> Shape:
    return (product(shape[: 1 - rank]), *shape[1 - rank :])


def _rewritten(builder: Builder, value: Value, operands: Operands) -> Term:
    if not operands or value.op == "matmul":
        args = tuple(term.reshape(shape).position for term, shape in operands)
        return builder.add(value._replace(args=args))
    first, first_shape = operands[0]
    if value.op == "reshape":
        return _freely_reshaped(first, value.shape) or first
    if value.op == "expand":
        return _as_operand(first, first_shape).expand(padded(value.shape, len(first.shape)))
    if value.op in REDUCTIONS:
        kept = _translated(value.shape, first_shape, first.shape)
        if kept is None:
            return first.reshape(first_shape).reduce(value.op, value.attr)
        return first.reduce(value.op, [dim for dim, size in enumerate(kept) if size == 1])
    for frame in (term.shape for term, shape in operands if product(shape) == product(value.shape)):
        if moved := _moved(operands, value.shape, frame, MAX_RECOMPUTED_DEPTH):
            return _applied(value, moved)
    return _applied(value, [_as_operand(term, shape) for term, shape in operands])


def _applied(value: Value, operands: Sequence[Term]) -> Term:
    if value.op == "cast":
        return operands[0].to(value.dtype)
    if value.op in COMPOSED and operands[0].dtype in COMPOSED[value.op].dtypes:
        return COMPOSED[value.op].expand(*operands)
    return operands[0].apply(value.op, *operands[1:])


def _as_operand(term: Term, shape: Shape) -> Term:
    return _freely_reshaped(term, shape) or term.reshape(shape)


def _freely_reshaped(term: Term, shape: Shape, depth: int = MAX_RECOMPUTED_DEPTH) -> Term | None:
    """The term in ``shape``, give or take leading ones, if only arguments need reshaping."""
    value, rank = term.value, max(len(shape), len(term.shape))
    if padded(term.shape, rank) == padded(shape, rank):
        return term
    if value.op in ("tensor", "constant"):
        return term.reshape(shape)
    operands = [term.builder.term(arg) for arg in value.args]
    if value.op == "reshape":
        return _freely_reshaped(operands[0], shape, depth)
    if depth and (value.op in OPS or value.op == "cast"):
        moved = _moved(
            [(operand, operand.shape) for operand in operands], term.shape, shape, depth - 1
        )
        return _applied(value, moved) if moved else None
    return None


def _moved(operands: Operands, old: Shape, new: Shape, depth: int) -> list[Term] | None:
    """Operands that broadcast to ``old``, as ones that broadcast to ``new``, at no cost."""
    moved = []
    for term, shape in operands:
        wanted = _translated(shape, old, new)
        if wanted is None or (reshaped := _freely_reshaped(term, wanted, depth)) is None:
            return None
        moved.append(reshaped)
    return moved


def _translated(shape: Shape, old: Shape, new: Shape) -> Shape | None:
    """What ``shape``, which broadcasts to ``old``, becomes when ``old`` is reshaped to ``new``."""
    shape, start = padded(shape, len(old)), 0
    result: list[Size] = []
    ends = {product(new[:end]): end for end in range(len(new) + 1)}
    for stop in range(1, len(old) + 1):
        if (end := ends.get(product(old[:stop]))) is None:
            continue
        # These dims of ``old`` hold the same elements as the next dims of ``new``.
        if shape[start:stop] == old[start:stop]:
            result += new[len(result) : end]
        elif product(shape[start:stop]) == 1:
            result += [1] * (end - len(result))
        else:
            return None
        start = stop
    return padded(tuple(result), len(new))


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
