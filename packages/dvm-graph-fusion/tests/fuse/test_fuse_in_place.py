"""An in-place op is replayed out of place, where its derivative may save or refuse other things."""

import pytest
import torch
from reported import replays

import dvm_graph_fusion as dvm
from dvm_graph_fusion._routes.fuse.replay.mutations import _out_of_place


def operands(op, tensor):
    required = [one for one in op._schema.arguments[1:] if not one.has_default_value()]
    samples = {"Tensor": tensor, "int": 1}
    return [samples.get(str(one.type), 0.5) for one in required]


def takes_floats(op):
    try:
        op(torch.rand(3), *operands(op, torch.rand(3)))
    except RuntimeError:
        return False
    return True


def converted_ops():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and packet.endswith("_") and not packet.endswith("__"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if _out_of_place(op) is not None and takes_floats(op):
                yield op


def gradients(function, overwritten):
    torch.manual_seed(0)
    x, other = torch.rand(2, 5).add(0.25).requires_grad_().unbind()
    other = other.clone()
    y = function(x, other)
    if overwritten in ("result", "operand"):
        (y if overwritten == "result" else other).detach().mul_(2)
    try:
        return torch.autograd.grad(y.sum(), (x, other), materialize_grads=True)
    except RuntimeError as error:
        return type(error)


def assert_as_in_eager(function, writes):
    fused = dvm.fuse(function)
    for overwritten in ("nothing", *writes):
        found, expected = gradients(fused, overwritten), gradients(function, overwritten)
        if isinstance(expected, type) or isinstance(found, type):
            assert found is expected, f"after a write to {overwritten}"
        else:
            torch.testing.assert_close(found, expected, equal_nan=True)
    assert replays() == len(writes)


@pytest.mark.parametrize("op", list(converted_ops()), ids=str)
def test_a_later_write_is_an_error_where_it_is_in_eager(op):
    samples = operands(op, None)

    def function(x, other):
        rest = [other if sample is None else sample for sample in samples]
        return op(x - 0.5, *rest)

    assert_as_in_eager(function, ["nothing", "result", "operand"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: torch.nn.functional.elu_(x - 0.5).add_(other),
        lambda x, other: torch.nn.functional.leaky_relu_(x - 0.5, -0.5) * other,
        lambda x, other: torch.nn.functional.elu_(x - 0.5, -1.0) * other,
    ],
)
def test_a_backward_that_eager_refuses(function):
    assert gradients(function, "nothing") is RuntimeError
    assert_as_in_eager(function, ["nothing", "nothing"])
