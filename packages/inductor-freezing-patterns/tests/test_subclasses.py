"""Weights that are tensor subclasses, as quantised and distributed ones are."""

import pytest
import torch
import torch.distributed as dist
from helpers import Net, applied, assert_matches
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import inductor_freezing_patterns as ifp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]


class Scaled(torch.Tensor):
    """Stands for ``values * scale + offset``. The scale is a number, and the offset optional."""

    def __new__(cls, values, scale, offset=None):
        return cls._make_wrapper_subclass(cls, values.shape, device=values.device)

    def __init__(self, values, scale, offset=None):
        self.values_, self.scale, self.offset = values, scale, offset

    def __repr__(self):
        return f"Scaled({self.scale})"

    def __tensor_flatten__(self):
        return ["values_"] if self.offset is None else ["values_", "offset"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, size, stride):
        return Scaled(parts["values_"], scale, parts.get("offset"))

    def plain(self):
        scaled = self.values_ * self.scale
        return scaled if self.offset is None else scaled + self.offset

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Scaled(args[0].values_, args[0].scale, args[0].offset)
        return op(*tree_map_only(Scaled, Scaled.plain, args), **(kwargs or {}))


def two_tensors():
    return Net(lambda m, x: x @ m.w.cos(), w=TwoTensor(torch.randn(4, 4), torch.randn(4, 4)))


def test_the_tensors_inside_are_written():
    net = two_tensors()
    compiled, x = torch.compile(net), torch.randn(3, 4)
    with ifp.enable(), torch.no_grad():
        for _ in range(2):
            assert_matches(compiled(x).b, net(x).b)
            net.w.mul_(2)
    assert applied("freezing") == applied("weight refresh") == 1


@pytest.mark.parametrize("old_one_lives", [False, True])
def test_a_tensor_inside_is_replaced(old_one_lives):
    net = two_tensors()
    compiled, x = torch.compile(net), torch.randn(3, 4)
    _old = net.w.b if old_one_lives else None
    with ifp.enable(), torch.no_grad():
        for _ in range(2):
            assert_matches(compiled(x).b, net(x).b)
            net.w.b = torch.randn(4, 4)
    assert applied("freezing") == 2


CHANGES = {
    "a setting": lambda weight: setattr(weight, "scale", 2.0),
    "a nested setting": lambda weight: setattr(weight.values_, "scale", 2.0),
    "one more tensor": lambda weight: setattr(weight, "offset", torch.randn(4, 4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_subclass_holds_changes(change):
    net = Net(lambda m, x: x @ m.w.cos(), w=Scaled(Scaled(torch.randn(4, 4), 0.25), 0.5))
    compiled, x = torch.compile(net, fullgraph=True), torch.randn(3, 4)
    with ifp.enable(), torch.no_grad():
        for _ in range(2):
            assert_matches(compiled(x), net(x))
        assert applied("freezing") == 1
        CHANGES[change](net.w)
        assert_matches(compiled(x), net(x))
    assert applied("freezing") == 2


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh(torch.get_default_device().type, (1,))
    dist.destroy_process_group()


def test_a_tensor_parallel_layer(mesh):
    net = Net(lambda m, x: m.linear(x).relu(), linear=nn.Linear(4, 4))
    parallelize_module(net, mesh, {"linear": ColwiseParallel()})
    compiled, x = torch.compile(net, fullgraph=True), torch.randn(3, 4)
    with ifp.enable(), torch.no_grad():
        for _ in range(2):
            assert_matches(compiled(x), net(x))
            net.linear.weight.mul_(2)
    assert applied("freezing") == 1
