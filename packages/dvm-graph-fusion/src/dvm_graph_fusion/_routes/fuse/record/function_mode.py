"""The function mode, which finds what a call learns of its tensors round the dispatcher.

A torch function must hand each of its tensors to an op, or be known to read only their layouts.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .... import _compat
from ...._frontend.rules import RULES
from .. import nodes
from ..errors import UnreplayableError
from ..tape import Tape
from .session import Session
from .state import State
from .varying import VaryingNumbers

# The guards fix the answers to these.
_LAYOUT_READERS = frozenset(
    """
    shape size dim ndim ndimension numel nelement stride dtype device layout requires_grad itemsize
    nbytes element_size get_device is_contiguous is_floating_point is_complex is_signed is_conj
    is_neg is_cuda is_cpu is_meta is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan is_mkldnn
    is_sparse is_sparse_csr is_nested is_quantized is_same_size result_type dim_order type
    __len__ __hash__ __iter__ to type_as view_as reshape_as expand_as new new_tensor _parse_to
    """.split()  # noqa: SIM905
)
# Of these, only the first tensor gives just its layout.
_FACTORIES = ("new", "new_tensor")
# They read values from memory that an op made for them.
_HIDDEN_READERS = ("ctc_loss", "histogramdd", "backward", "grad", "numpy", "__array__")
_GUARDED_ATTRIBUTES = ("grad", "is_leaf")
# No setting chooses the kernels of these, or of a tensor's operators and attributes.
_ARITHMETIC = frozenset(
    """
    linear matmul float half bfloat16 contiguous flatten chunk square softmax dropout layer_norm
    """.split()  # noqa: SIM905
).union(_LAYOUT_READERS, (name.split(".")[1] for name in RULES if name.startswith("aten.")))
MAX_READ_ELEMENTS = 1024


class CallWatcher(torch.overrides.TorchFunctionMode):
    def __init__(self, session: Session, tape: Tape, state: State, numbers: VaryingNumbers) -> None:
        self.session, self.tape, self.state, self.numbers = session, tape, state, numbers

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        session, kwargs = self.session, kwargs or {}
        before = session.untraced(self._if_watching, self._before, func, args, kwargs)
        if before is None:
            return func(*args, **kwargs)
        was_paused, session.is_paused = session.is_paused, False
        try:
            result = func(*args, **kwargs)
        finally:
            session.is_paused = was_paused
        session.untraced(self._if_watching, self._after, func, args, result, *before)
        return result

    def _if_watching(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.session.is_watching:
            return None
        try:
            with _compat.without_torch_functions():
                return function(*args)
        except Exception as error:
            self.session.refuse(error)

    def _before(self, func: Any, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], int]:
        tensors = list(_tensors_in((*args, *kwargs.values())))
        for tensor in tensors:
            self.tape.node(tensor)
        self.tape.used.clear()
        if type(func) is types.FunctionType and not func.__module__.startswith("torch"):
            raise UnreplayableError(f"{func.__name__} can be overridden like a torch function")
        name = getattr(func, "__name__", "")
        if not (name in _ARITHMETIC or name.startswith("__")):
            self.state.guard_rare_settings()
        if kwargs.get("requires_grad"):
            raise UnreplayableError("it makes a tensor that requires a gradient")
        return tensors, len(self.tape.graph.nodes)

    def _after(
        self, func: Any, args: Any, result: Any, tensors: list[torch.Tensor], count: int
    ) -> None:
        name = getattr(func, "__name__", "")
        if name in ("__set__", "__delete__"):
            raise UnreplayableError(f"it sets a tensor's {_attribute_name(func)}")
        if name == "__get__":
            name = _attribute_name(func)
            if name in _GUARDED_ATTRIBUTES and id(args[0]) in self.state.sources:
                self.state.guard_attribute(args[0], name)
                return
        if name == "data":
            self.tape.node(result).target = nodes.data_of
        elif name == "tolist" and args[0].numel() <= MAX_READ_ELEMENTS:
            node = self.tape.call(torch.Tensor.tolist, (self.tape.node(args[0]),))
            node.meta["read"] = repr(result)
        elif name in _HIDDEN_READERS or any(self._unseen(name, tensors, result)):
            raise UnreplayableError(f"it uses a tensor's {name}, which is not an ATen op")
        elif self.numbers.is_looking:
            self.numbers.on_function(name, self.tape, count)

    def _unseen(self, name: str, tensors: list[torch.Tensor], result: Any) -> Iterator[bool]:
        if name in _LAYOUT_READERS:
            tensors = tensors[1:] if name in _FACTORIES else []
        is_in_place = name.endswith("_") and not name.endswith(("__", "dropout_"))
        results = () if is_in_place else result if type(result) in (list, tuple) else (result,)
        for tensor in tensors:
            is_passed_through = any(tensor is value for value in results)
            yield not (id(tensor) in self.tape.used or is_passed_through)


def _attribute_name(accessor: Any) -> str:
    descriptor = accessor.__self__
    return getattr(descriptor, "fget", descriptor).__name__


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, slice):
            yield from _tensors_in((value.start, value.stop, value.step))
