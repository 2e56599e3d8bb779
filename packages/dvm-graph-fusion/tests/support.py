"""Shared by the tests: run a function through the compiler, and compare it with eager."""

import contextlib
import copy
import functools

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

import dvm_graph_fusion as dvm
from dvm_graph_fusion._compiler.plan import Planner
from dvm_graph_fusion._compiler.schedule import schedule
from dvm_graph_fusion._frontend.effects import op_name, writes
from dvm_graph_fusion._frontend.rewrite import fuse_graph
from dvm_graph_fusion._frontend.rules import RULES, Role
from dvm_graph_fusion._ir import dtypes
from dvm_graph_fusion._ir.reference import torch_dtype
from dvm_graph_fusion._routes.backend.whole_ops import keeping_ops_whole
from dvm_graph_fusion._routes.defaults import checked_options
from dvm_graph_fusion._routes.graph_function import add_region_call, generate
from dvm_graph_fusion._targets.cuda.tiling import CudaTiler

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROUTES = ["backend", "inductor"]
ALL_ROUTES = [*ROUTES, "fuse"]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [torch_dtype(dtype) for dtype in dtypes.DTYPES.values()]
H100 = CudaTiler(processors=132, shared_bytes=227 * 1024)


class Fused:
    """A function traced to ATen ops and fused, without the seconds that Dynamo takes."""

    def __init__(self, function, *args, dynamic=False, functional=True, **options):
        mode = "symbolic" if dynamic else "fake"
        with enable_python_dispatcher(), keeping_ops_whole():
            self.module = make_fx(function, tracing_mode=mode)(*args)
        graph = self.module.graph
        if functional:  # as AOTAutograd would: some composite ops work in place on a temporary
            _make_functional(graph)
        self.programs, self.declined, _ = fuse_graph(
            graph, checked_options(options), add_region_call, True
        )
        self.source = generate(graph, self.module, inputs_are_guarded=False)
        self.regions = self.source.regions
        self._run = self.source.load()

    def __call__(self, *args):
        return self._run(tree_leaves(args))

    @property
    def left(self):
        """The ATen ops that still do work in the graph."""
        names = [op_name(node) for node in self.module.graph.nodes]
        return [
            name
            for name in names
            if name.startswith("aten.")
            and not name.startswith(("aten.sym_", "aten.empty"))
            and not (name in RULES and RULES[name].role in (Role.VIEW, Role.CONSTANT))
        ]

    @property
    def launches(self):
        """The kernels of the last call. A region that fell back to the reference has no plan."""
        return [launch for r in self.regions for launch in r._machine.last_plan.launches]


def h100_launches(fused):
    """The kernels that such a GPU would run, for contiguous arguments of the traced shapes."""
    launches = []
    for program in fused.programs:
        values = [*program.arguments, *(value for value in program.values if value.op == "matmul")]
        args = [torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="meta") for x in values]
        launches += Planner(schedule(program), H100).plan(args).launches
    return launches


def _make_functional(graph):
    for node in graph.nodes:
        if writes(node.target):
            assert len(node.args[0].users) == 1 and node.args[0].op != "placeholder"
            _, name, overload = op_name(node).split(".")
            node.target = getattr(getattr(torch.ops.aten, name.removesuffix("_")), overload)


def assert_same(actual, expected, **tolerances):
    """Values, dtypes and shapes; and strides, wherever they have a meaning."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for ours, eager in zip(actual, expected, strict=True):
        if isinstance(eager, torch.Tensor) and eager.numel():
            dims = [dim for dim, size in enumerate(eager.shape) if size > 1]
            assert [ours.stride(d) for d in dims] == [eager.stride(d) for d in dims]


def check(function, *args, left=(), kernels=None, dynamic=False, deny=(), **tolerances):
    """The function matches eager, leaves its inputs alone, and only ``left`` stays with ATen."""
    before = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    fused = Fused(function, *args, dynamic=dynamic, deny=deny)
    assert_same(fused(*args), function(*args), **tolerances)
    torch.testing.assert_close(list(args), before, rtol=0, atol=0, equal_nan=True)
    assert [name.split(".")[1] for name in fused.left] == list(left), fused.declined
    launches = fused.launches
    assert kernels is None or len(launches) == kernels, "\n".join(map(str, launches))
    return fused


def compiled(function, route, options=None, **compile_options):
    """The function by one of the ways in."""
    if route == "fuse":
        return rehearsed(dvm.fuse(function))
    if route == "backend":
        return torch.compile(function, backend="dvm", options=options, **compile_options)
    inductor = torch.compile(function, **compile_options)

    def call(*args, **kwargs):
        with dvm.enable(**(options or {})):
            return inductor(*args, **kwargs)

    return call


def rehearsed(fused):
    """Each call is first made on copies of its arguments, so that the real one can be a replay."""

    def copy_of(value, storages):
        if not isinstance(value, torch.Tensor):
            return value
        return copy.deepcopy(value.detach(), storages).requires_grad_(value.requires_grad)

    def call(*args, **kwargs):
        for _ in range(2):
            copies = tree_map(functools.partial(copy_of, storages={}), (args, kwargs))
            with contextlib.suppress(Exception), torch.random.fork_rng():
                fused(*copies[0], **copies[1])
        return fused(*args, **kwargs)

    return call


def fused_ops():
    return {op.split(".")[1] for region in dvm.report().regions for op in region.ops}


def reasons():
    return {entry.subject: entry.detail for entry in dvm.report().declined}


def sample(shape, dtype=torch.float32, device="cpu"):
    if dtype.is_floating_point:
        return torch.randn(shape).to(device, dtype)
    low, high = (0, 2) if dtype == torch.bool else (-9, 10)
    return torch.randint(low, high, shape).to(device, dtype)
