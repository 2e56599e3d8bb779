import types

import pytest
import torch
from torch._dynamo.backends import cudagraphs
from torch._inductor import utils
from torch._prims import rng_prims
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import npu_inductor_hooks as hooks

aten = torch.ops.aten


class Described(torch.Tensor):
    """A tensor that only says which device it is on."""

    @property
    def device(self):
        return types.SimpleNamespace(type=self.device_type)


def graph_with(target, device="npu", index=torch.int64, value=None):
    """``abs``, then ``target``, then ``neg``."""

    def described(node, dtype=torch.float32):
        node.meta["val"] = torch.empty(4, dtype=dtype).as_subclass(Described)
        node.meta["val"].device_type = device
        return node

    graph = torch.fx.Graph()
    x, indices = described(graph.placeholder("x")), described(graph.placeholder("i"), index)
    first = described(graph.call_function(aten.abs.default, (x,)))
    node = described(graph.call_function(target, (first, [None, indices], x), name="suspect"))
    if value is not None:
        node.meta["val"] = value
    graph.output(described(graph.call_function(aten.neg.default, (node,))))
    return types.SimpleNamespace(graph=graph)


def is_refused(module):
    node = utils.get_first_incompatible_cudagraph_node(module)
    assert node is None or node.name == "suspect"
    return node is not None


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def hook():
    return hooks.patch_get_first_incompatible_cudagraph_node()


INDEX_PUTS = [
    *(aten.index_put.default, aten.index_put_.default, aten.index_put.hacked_twin),
    *(aten._unsafe_index_put.default, aten._index_put_impl_.default),
]
SCATTERS = [
    *(aten.scatter.src, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_.src),
    *(aten.scatter_add.default, aten.scatter_add_.default),
    *(aten.scatter_reduce.two, aten.scatter_reduce_.two, aten.scatter_reduce.two_out),
]


@pytest.mark.parametrize("op", INDEX_PUTS, ids=str)
def test_index_put_with_a_mask(op):
    assert is_refused(graph_with(op, index=torch.bool))
    assert is_refused(graph_with(op, index=torch.uint8))
    assert not is_refused(graph_with(op))


@pytest.fixture(scope="module")
def fbgemm():
    library = torch.library.Library("fbgemm", "FRAGMENT")
    for name in ("dense_to_jagged", "jagged_to_padded_dense"):
        library.define(f"{name}(Tensor x) -> Tensor")
    yield torch.ops.fbgemm
    library._destroy()


def test_ops_that_are_never_captured(fbgemm):
    for op in (
        *(rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state),
        *(aten._local_scalar_dense.default, aten.item.default, aten._assert_scalar.default),
        aten._fused_moving_avg_obs_fq_helper.default,
        aten._fused_moving_avg_obs_fq_helper_functional.default,
        *(fbgemm.dense_to_jagged.default, fbgemm.jagged_to_padded_dense.default),
        aten._jagged_to_padded_dense_forward.default,
    ):
        assert is_refused(graph_with(op)), op
    assert not is_refused(graph_with(aten.add.Tensor))


@pytest.mark.parametrize("op", INDEX_PUTS + SCATTERS, ids=str)
def test_deterministic_algorithms_on_the_npu_but_not_on_cuda(op, request):
    assert not is_refused(graph_with(op))
    request.getfixturevalue("deterministic")
    assert is_refused(graph_with(op))
    assert not is_refused(graph_with(op, "cuda"))


def test_what_stock_refuses_is_still_refused():
    library = torch.library.Library("npu_hooks_test", "FRAGMENT")
    library.define("unsafe(Tensor x) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
    assert is_refused(graph_with(torch.ops.npu_hooks_test.unsafe.default))
    assert is_refused(graph_with(aten.add.Tensor, value=torch.eye(2).to_sparse()))
    with FakeTensorMode(shape_env=ShapeEnv()):
        unbacked = torch.ones(4).nonzero()
    assert is_refused(graph_with(aten.add.Tensor, value=unbacked))
    eigh = aten._linalg_eigh.default
    assert is_refused(graph_with(eigh)) == (str(eigh) in utils.FORBIDDEN_CUDAGRAPH_OPS)


def test_copies_of_the_check_follow_the_hook_and_the_report_says_why(hook, deterministic):
    module = graph_with(aten.scatter_add_.default)
    assert cudagraphs.get_first_incompatible_cudagraph_node(module).name == "suspect"
    (entry,) = hooks.report().declined
    assert entry.subject == "graph capture of aten.scatter_add_.default"
    assert "deterministic" in entry.detail
    hook.disable()
    assert cudagraphs.get_first_incompatible_cudagraph_node(module) is None
