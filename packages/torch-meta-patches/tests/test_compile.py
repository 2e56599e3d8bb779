import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import pattern_matcher
from torch._inductor.codecache import FxGraphCachePickler, FxGraphHashDetails
from torch.fx.experimental.proxy_tensor import make_fx

import torch_meta_patches as patches

BF16 = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x = x + torch.tensor([1.0], device=x.device) + x.new_tensor([2.0])
        x = self.linear(x * torch.as_tensor(3.0, device=x.device))
        if torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                x = (x.float() @ self.linear.weight).to(torch.get_autocast_dtype(x.device.type))
        return F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5)


def _graphs_of(function, device):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda gm, _: graphs.append(gm.code) or gm)
    torch.compiler.reset()
    x = torch.ones(1, 2, 4, 8, device=device)
    output = torch.compile(function, backend=backend, fullgraph=True)(x)
    output.float().sum().backward()
    return output, graphs


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
class TestAotAutograd:
    @pytest.mark.parametrize("inside", [False, True])
    def test_a_meta_model_under_autocast(self, patched, inside):
        model = Model().to("meta")

        def with_autocast(x):
            with torch.autocast("meta", dtype=BF16):
                return model(x)

        with torch.autocast("meta", BF16, enabled=not inside):
            output, (forward, _) = _graphs_of(with_autocast if inside else model, "meta")
        assert (output.dtype, model.linear.weight.grad.dtype) == (BF16, torch.float32)
        assert "_scaled_dot_product_cudnn_attention" in forward

    @pytest.mark.parametrize("autocast", [False, True])
    def test_real_devices_get_the_same_graphs(self, autocast):
        model = Model()
        with torch.autocast("cpu", enabled=autocast):
            with patches.enable():
                torch._dynamo.trace_rules.clear_lru_cache()  # As starting a process group does.
                _, during = _graphs_of(model, "cpu")
            _, after = _graphs_of(model, "cpu")
        assert during == after and len(after) == 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_dynamic_shapes_stay_dynamic(patched, device):
    graphs = []
    compiled = torch.compile(
        lambda x: (x % 2).cumsum(0), backend=lambda gm, _: graphs.append(gm) or gm, dynamic=True
    )
    for rows in (3, 5):
        x = torch.ones(rows, 7, device=device, requires_grad=True) * 2
        assert compiled(x[1:]).shape == (rows - 1, 7)
    assert len(graphs) == 1


def test_known_values_cross_a_graph_break(strict):
    def count(mask):
        return torch.ones((mask + torch.tensor([1], device="meta")).sum().item(), device="meta")

    assert torch.compile(count, backend="aot_eager")(torch.tensor([1, 2]).to("meta")).shape == (5,)


@pytest.mark.slow
def test_inductor_runs_a_meta_model(patched):
    output = torch.compile(Model().to("meta"))(torch.ones(1, 2, 4, 8, device="meta"))
    output.sum().backward()
    assert output.is_meta and output.shape == (1, 2, 4, 8)


def _traced(device, dtype=torch.float32):
    x = torch.empty(2, device=device, dtype=dtype)
    return make_fx(lambda x: x.neg(), tracing_mode="fake")(x)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_patterns_match_on_meta_and_real_devices_keep_the_check():
    patterns = pattern_matcher.PatternMatcherPass()
    neg = pattern_matcher.CallFunction(torch.ops.aten.neg.default, pattern_matcher.Arg())
    pattern_matcher.register_graph_pattern(neg, pass_dict=patterns)(lambda *_: None)

    def matches():
        cases = [("meta",), ("cpu",), ("cpu", torch.complex64)]
        return [patterns.apply(_traced(*case).graph) for case in cases]

    assert matches() == [0, 1, 0]
    with patches.patch_fallback_node_due_to_unsupported_type():
        assert matches() == [1, 1, 0]


def test_only_meta_graphs_get_other_cache_keys():
    def key(device):
        graph = _traced(device)
        x = next(iter(graph.graph.nodes)).meta["val"]
        return FxGraphCachePickler(graph).get_hash(FxGraphHashDetails(graph, [x], {}, []))

    keys = [(key("cpu"), key("meta"))]
    for like in ("cpu", "cuda"):
        with patches.enable(like=like):
            keys.append((key("cpu"), key("meta")))
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [1, 3]


def test_specialize_float_makes_a_graph_for_each_value():
    graphs = []
    scale = torch.compile(lambda x, s: x * s, backend=lambda gm, _: graphs.append(gm) or gm)
    with patches.specialize_float():
        for value in (0.5, 1.5, 2.5):
            scale(torch.ones(2, device="meta"), value)
    assert len(graphs) == 3


def test_prepare_freezing_makes_parameters_attributes():
    inputs = []
    layer = nn.Linear(2, 2, device="meta")
    with patches.prepare_freezing(), torch.no_grad():
        compiled = torch.compile(layer, backend=lambda gm, args: inputs.extend(args) or gm)
        compiled(torch.ones(2, device="meta"))
    assert len(inputs) == 1


def test_only_patch_torch_changes_dynamo_and_it_does_so_for_every_thread():
    seen = []

    def look():
        seen.append((torch._dynamo.config.specialize_float, torch._dynamo.config.prepare_freezing))

    with patches.enable():
        look()
    with patches.patch_torch():
        (thread := threading.Thread(target=look)).start()
        thread.join()
    look()
    assert seen == [(False, False), (True, True), (False, False)]
