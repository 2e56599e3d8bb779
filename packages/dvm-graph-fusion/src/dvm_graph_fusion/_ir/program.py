"""``Program``: a fused region as plain immutable data. ``reference.py`` defines its meaning."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._lazy import cached_property
from .dtypes import DType, dtype_named
from .errors import DeclinedError, MalformedProgramError
from .ops import OPS
from .sizes import Polynomial, Shape

FORMAT_VERSION = 1

ARGUMENTS = ("tensor", "symbol", "scalar")
VIEWS = ("reshape", "permute", "expand", "slice")
INDEXED = ("gather", "scatter")
PATCHES = ("scatter", "place")
"""A copy of the first operand, a part of which is then overwritten."""


class Value(NamedTuple):
    """One step of a program. ``args`` are positions of earlier values.

    ==================  =====================================================================
    op                  attr
    ==================  =====================================================================
    tensor              (position,): a tensor argument, with any strides
    symbol              (position,): an int argument that sizes depend on
    scalar              (position, form): a "number", or a zero-dimensional CPU "tensor"
    constant            (text,): the number as text, which tells 0.0 from -0.0
    size                (size,): a size, as a number
    iota                (): 0, 1, 2 ... along the only dim
    cast, bitcast,      (): all that they need is in ``shape`` and ``dtype``
    reshape, expand
    permute             the dims
    slice               (dim, start, step); the step may be -1
    cat                 (dim,)
    gather              (dim,): as ``torch.gather`` of a source and an index, whose other sizes
                        are the same; or (dim, "nested"), see ``Term.gather``
    scatter             (dim,): likewise ``torch.scatter`` of a base, an index and a source
    place               a start for each dim, then a step for each: a base, with that window of it
                        replaced by a source
    matmul              (): of two tensor arguments, plus a third as the bias
    a reduction         the dims, which are kept with size 1
    an elementwise op   (): operands broadcast, and are never 16-bit
    ==================  =====================================================================
    """

    op: str
    args: tuple[int, ...]
    shape: Shape
    dtype: DType
    attr: tuple[Any, ...] = ()

    @property
    def may_fail(self) -> bool:
        """For some values of its operands."""
        if self.op in OPS:
            return OPS[self.op].checks_integers and self.dtype.is_integer
        return self.op in INDEXED

    @property
    def number(self) -> float:
        return float(self.attr[0]) if self.dtype.is_floating else int(self.attr[0])


class Output(NamedTuple):
    value: int
    strides: Shape
    target: int | None = None
    """An argument that is overwritten with this output afterwards, so may hold it at once."""


@dataclass(frozen=True)
class Program:
    device: str
    values: tuple[Value, ...]
    outputs: tuple[Output, ...]
    origins: tuple[str, ...] = ()
    """The ATen ops that were fused."""
    donated: tuple[int, ...] = ()
    """Arguments that are dead after the call, so their memory may be reused."""
    copy_strided: bool = False
    """Whether arguments that are not contiguous are copied first."""
    specialize: bool = False
    """Whether hot CUDA kernels get builds of their own."""

    @cached_property
    def arguments(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.op in ARGUMENTS)

    @cached_property
    def name(self) -> str:
        return "dvm_" + hashlib.sha256(self.to_json().encode()).hexdigest()[:8]

    def to_json(self) -> str:
        fields = [getattr(self, field) for field in self.__dataclass_fields__]
        return json.dumps([FORMAT_VERSION, *fields], separators=(",", ":"), default=_encoded)

    @classmethod
    def from_json(cls, text: str) -> "Program":
        """It reads the form alone. ``verify`` checks the meaning."""
        try:
            decoded = json.loads(text, object_hook=lambda size: Polynomial(_tuples(size["terms"])))
            version, *fields = _tuples(decoded)
            if version != FORMAT_VERSION:
                raise ValueError(f"program format {version}; this release reads {FORMAT_VERSION}")
            device, values, outputs, *rest = fields
            values = tuple(
                Value(op, args, shape, dtype_named(dtype), attr)
                for op, args, shape, dtype, attr in values
            )
            return cls(device, values, tuple(Output(*output) for output in outputs), *rest)
        except DeclinedError as dtype:
            raise MalformedProgramError(f"cannot read the program: unknown {dtype}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise MalformedProgramError(f"cannot read the program: {error}") from error

    def __str__(self) -> str:
        lines = []
        for position, value in enumerate(self.values):
            operands = ", ".join([*(f"%{arg}" for arg in value.args), *map(str, value.attr)])
            lines.append(f"%{position} = {value.op}({operands}) : {value.dtype}{list(value.shape)}")
        lines += [f"output %{out.value} strides {list(out.strides)}" for out in self.outputs]
        return "\n".join(lines)


def _encoded(data: DType | Polynomial) -> Any:
    return data.name if isinstance(data, DType) else vars(data)


def _tuples(data: Any) -> Any:
    return tuple(map(_tuples, data)) if isinstance(data, list) else data
