"""DVM's builder, interpreted with torch ops on the CPU. It refuses all that is outside the rules.

It is written from the builder's own interface and shares nothing with the package.
"""

import types

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOAT = (torch.float32,)  # The real builder gets bfloat16 arithmetic and float16 sums wrong.
NUMERIC = (torch.float32, torch.int32, torch.int64)

UNARY = ("abs", "sqrt", "exp", "log", "reciprocal", "round", "floor", "ceil", "trunc")
COMPARISONS = {
    "equal": torch.eq,
    "not_equal": torch.ne,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
}
ARITHMETIC = {
    "add": NUMERIC,
    "sub": NUMERIC,
    "mul": (torch.float32, torch.int32),
    **dict.fromkeys(("div", "pow", "maximum", "minimum"), FLOAT),
    **dict.fromkeys(("logical_and", "logical_or"), (torch.bool,)),
}

DataType = types.SimpleNamespace(**{str(d)[6:]: d for d in (*NUMERIC, *HALVES, torch.bool)})
chip = types.SimpleNamespace(is_950=False, is_capturing=False)
launched = []
"""The kernel of each launch."""
queued = set()


class BuilderError(AssertionError):
    pass


def _need(condition, what):
    if not condition:
        raise BuilderError(what)


class _Tensor:
    def __init__(self, dtype, compute):
        self.dtype, self.compute, self.value = dtype, compute, None


class _Scalar:
    def __init__(self, dtype):
        self.dtype, self.value = dtype, None


def _now(operand):
    if isinstance(operand, list):
        return [_now(member) for member in operand]
    return operand.value if isinstance(operand, _Tensor | _Scalar) else operand


def _check_number(number, dtype):
    is_float = (
        number.dtype == torch.float32 if isinstance(number, _Scalar) else type(number) is float
    )
    _need(isinstance(number, _Scalar) or type(number) in (int, float), f"{number!r} as a number")
    _need(dtype in NUMERIC and is_float == (dtype == torch.float32), f"a number for {dtype}")


class GraphSplitKernel:
    is_dynamic = False

    def __init__(self):
        self.calls, self.inputs, self.steps, self.stores = [], [], [], []
        self.is_set_up = False

    def _step(self, name, dtype, function, *operands):
        _need(not self.is_set_up, "a call after setup")
        _need(not (chip.is_950 and dtype == torch.int64), "int64 on an Ascend 950")
        for operand in operands:
            _need(not isinstance(operand, _Tensor) or operand in self.steps, "a foreign value")
            _need(not isinstance(operand, list) or len(operand) <= 8, "more than 8 dims")
        self.calls.append(name)
        self.steps.append(_Tensor(dtype, lambda: function(*map(_now, operands))))
        return self.steps[-1]

    def _input(self, name, shape, strides, dtype):
        _need(self.is_dynamic or all(size > 0 for size in shape), f"the shape {shape}")

        def accept(tensor):
            _need(tensor.device.type == "npu" and tensor.dtype == dtype, "another kind of tensor")
            _need(tensor.numel() and tensor.dim() == len(shape), "empty, or of another rank")
            _need(self.is_dynamic or list(tensor.shape) == shape, "another shape")
            if strides is None:
                _need(tensor.is_contiguous(), "a load of a tensor that is not contiguous")
            else:
                _need(tensor.stride(-1) == 1 and tensor.shape[-1] != 1, "a view without rows")
                _need(self.is_dynamic or list(tensor.stride()) == strides, "other strides")
            load.value = tensor.detach().cpu()

        load = self._step(name, dtype, lambda shape: load.value, shape)
        load.kind = name
        self.inputs.append(accept)
        return load

    def load(self, shape, dtype, /):
        return self._input("load", shape, None, dtype)

    def view_load(self, shape, strides, dtype, /):
        _need(dtype.itemsize in (2, 4), f"a view of {dtype}")
        return self._input("view_load", shape, strides, dtype)

    def full(self, number, shape, dtype, /):
        _check_number(number, dtype)
        return self._step(
            "full", dtype, lambda n, s: torch.tensor(n, dtype=dtype).expand(s), number, shape
        )

    def cast(self, x, dtype, /):
        return self._step("cast", dtype, lambda a: a.to(dtype), x)

    def reshape(self, x, shape, /):
        _need(x.dtype != torch.bool and -1 not in shape, "a reshape of bools, or to no set size")
        return self._step("reshape", x.dtype, torch.reshape, x, shape)

    def broadcast(self, x, shape, /):
        _need(-1 not in shape, "a broadcast to no set size")
        return self._step("broadcast", x.dtype, torch.broadcast_to, x, shape)

    def logical_not(self, x, /):
        _need(x.dtype == torch.bool, f"logical_not in {x.dtype}")
        return self._step("logical_not", x.dtype, torch.logical_not, x)

    def select(self, condition, a, b, /):
        _need(all(isinstance(x, _Tensor) for x in (condition, a, b)), "a number given to select")
        _need(condition.dtype == torch.bool and a.dtype == b.dtype in NUMERIC, "select's dtypes")
        return self._step("select", a.dtype, torch.where, condition, a, b)

    def matmul(self, left, right, swap_left, swap_right, bias=None, /):
        operands = [left, right] + [bias] * (bias is not None)
        _need(all(getattr(x, "kind", None) == "load" for x in operands), "a product of non-loads")
        _need(all(x.dtype == left.dtype in HALVES for x in operands), "a product's dtypes")

        def multiply(a, b, c=None):
            _need(2 <= a.dim() <= 4 and 2 <= b.dim() <= 4, "a product's ranks")
            _need(chip.is_950 or max(a.shape[-1], b.shape[-1]) <= 65280, "rows that are too long")
            result = (a.mT if swap_left else a).float() @ (b.mT if swap_right else b).float()
            _need(c is None or c.shape == result.shape[-1:], "a bias of another shape")
            return (result if c is None else result + c).to(left.dtype)

        name = f"matmul_{'nt'[swap_left]}{'nt'[swap_right]}{'_bias' * (bias is not None)}"
        return self._step(name, left.dtype, multiply, *operands)

    def _unary(self, name, x, /):
        _need(x.dtype in FLOAT, f"{name} in {x.dtype}")
        return self._step(name, x.dtype, getattr(torch, name), x)

    def _binary(self, name, a, b, /):
        dtypes = {x.dtype for x in (a, b) if isinstance(x, _Tensor)}
        _need(len(dtypes) == 1, f"{name} of mixed dtypes, or of two numbers")
        (dtype,) = dtypes
        _need(dtype in ARITHMETIC.get(name, NUMERIC), f"{name} in {dtype}")
        _need(name != "pow" or isinstance(a, _Tensor), "pow takes the logarithm of a number base")
        for number in (x for x in (a, b) if not isinstance(x, _Tensor)):
            _check_number(number, dtype)
        function = COMPARISONS.get(name) or getattr(torch, name)

        def compute(*operands):
            return function(*(torch.as_tensor(x, dtype=dtype) for x in operands))

        return self._step(name, torch.bool if name in COMPARISONS else dtype, compute, a, b)

    def _reduce(self, name, x, dims, keepdims, /):
        _need(x.dtype in FLOAT, f"{name} in {x.dtype}")
        _need(dims and min(dims) >= 0, "no dims, which would mean all")
        function = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name]
        return self._step(name, x.dtype, function, x, dims, keepdims)

    def __getattr__(self, name):
        groups = (
            (UNARY, self._unary),
            ((*ARITHMETIC, *COMPARISONS), self._binary),
            (("sum", "max", "min"), self._reduce),
        )
        for names, method in groups:
            if name in names:
                return lambda *operands, method=method: method(name, *operands)
        raise AttributeError(f"the builder has no {name}")

    def store(self, x, /):
        _need(x in self.steps, "a store of a number")
        self.stores.append(x)

    def set_kernel_info(self, name, full_name, /):
        self.name = name

    def setup(self):
        _need(self.stores and {"load", "view_load"} & set(self.calls), "no load, or no store")
        self.is_set_up = True

    def das(self):
        return " ".join(self.calls)

    def __call__(self, *args):
        _need(self.is_set_up, "a launch before setup")
        _need(not (self.is_dynamic and chip.is_capturing), "a dynamic kernel under capture")
        for accept, arg in zip(self.inputs, args, strict=True):
            accept(arg)
        for step in self.steps:
            step.value = step.compute()
            _need(step.value.dtype == step.dtype and step.value.numel(), "an unexpected result")
        _need(self not in queued, "a launch while the last one may still be queued")
        queued.add(self)
        launched.append(self)
        results = [
            torch.empty(x.value.shape, dtype=x.dtype, device="npu").copy_(x.value)
            for x in self.stores
        ]
        return results[0] if len(results) == 1 else tuple(results)


class DynGraphSplitKernel(GraphSplitKernel):
    is_dynamic = True

    def scalar(self, dtype, /):
        _need(dtype in (torch.int64, torch.float32), f"a scalar of {dtype}")
        scalar = _Scalar(dtype)

        def accept(number):
            _need(
                type(number) is (int if dtype == torch.int64 else float), f"{number!r} for {dtype}"
            )
            scalar.value = number

        self.inputs.append(accept)
        return scalar
