"""The two ways in: options, dynamic shapes, caches, and what is left to PyTorch."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, ROUTES, Fused, assert_same, compiled, fused_ops, reasons, sample
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor

import dvm_graph_fusion as dvm
from dvm_graph_fusion._frontend.rules import RULES
from dvm_graph_fusion._ir.program import Program


def three_regions(x):
    return ((x.exp() + 1).cumsum(0).tanh() * 2).cumsum(0).abs()


def test_the_public_names():
    assert dvm.__all__ == [
        "DvmGraphFusionPatch",
        "disable",
        "enable",
        "fuse",
        "is_enabled",
        "report",
        "unfuse",
    ]


def test_enable_nests_and_restores():
    from torch._inductor import compile_fx

    original = compile_fx.compile_fx
    with dvm.DvmGraphFusionPatch():
        with dvm.DvmGraphFusionPatch(max_regions=1), dvm.enable():
            assert compile_fx.compile_fx is not original
        assert dvm.is_enabled()
    assert (dvm.is_enabled(), compile_fx.compile_fx) == (False, original)
    for patch in (dvm.DvmGraphFusionPatch, dvm.DvmGraphFusionPatch()):
        patch.enable()
        assert dvm.is_enabled()
        patch.disable()
        assert (dvm.is_enabled(), compile_fx.compile_fx) == (False, original)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"denied": ["exp"]}, "deny, max_regions, noncontiguous, specialize"),
        ({"deny": ["sigmod"]}, "did you mean 'sigmoid'"),
        ({"max_regions": -1}, "0 or more"),
        ({"noncontiguous": "skip"}, "'fuse', 'copy'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dvm.enable(**options)
    assert not dvm.is_enabled()
    with pytest.raises(Exception, match=message):
        torch.compile(torch.exp, backend="dvm", options=options)(torch.ones(1))


@pytest.mark.parametrize("name", ["tanh", "aten.tanh", "aten.tanh.default", torch.ops.aten.tanh])
def test_deny(name):
    x = sample((5,))
    assert_same(compiled(three_regions, "backend", {"deny": [name]})(x), three_regions(x))
    assert fused_ops() == {"exp", "add", "mul", "abs"}
    assert "denied" in reasons()["aten.tanh.default"]


@pytest.mark.parametrize("limit", range(5))
def test_max_regions(limit):
    x = sample((5,))
    fused = Fused(three_regions, x, max_regions=limit)
    assert_same(fused(x), three_regions(x))
    expected = [("aten.exp.default", "aten.add.Tensor"), ("aten.tanh.default", "aten.mul.Tensor")]
    assert [region.ops for region in fused.regions] == [*expected, ("aten.abs.default",)][:limit]


@pytest.mark.parametrize(("policy", "copies"), [("fuse", 0), ("copy", 1)])
def test_noncontiguous_inputs(policy, copies):
    x = sample((8, 6))[:, ::2]
    fused = Fused(torch.exp, x, noncontiguous=policy)
    assert_same(fused(x), x.exp())
    with torch.profiler.profile() as profile:
        fused(x)
    assert [event.name for event in profile.events()].count("aten::clone") == copies


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ROUTES)
def test_new_shapes_and_numbers_do_not_recompile(route, device):
    def function(x, count, scale):
        return F.softmax(x[:, 1:] * scale + count, -1).sum(0) / x.shape[0]

    counter = CompileCounterWithBackend("dvm" if route == "backend" else "inductor")
    run = torch.compile(function, backend=counter, dynamic=True)
    with dvm.enable():
        for rows, columns in ((4, 9), (7, 30), (300, 5), (2, 5000)):
            args = sample((rows, columns), device=device), rows + 3, 1 / columns
            assert_same(run(*args), function(*args))
    assert counter.frame_count == 1
    assert {"mul", "add", "sum", "div"} <= fused_ops()
    assert all(region._machine.last_plan for region in dvm.report().regions)


def test_a_dynamic_size_of_zero():
    def function(x):
        return (x[2:] * 2).sum(0) + 1

    fused = Fused(function, sample((5, 3)), dynamic=True)
    x = sample((2, 3))
    assert_same(fused(x), function(x))
    assert "a size is zero" in str(dvm.report())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sample((3,), torch.int32).to(torch.uint16), "dtype uint16"),
        (lambda: torch.randn(3, dtype=torch.complex64), "dtype complex64"),
        (lambda: sample((2,) * 9), "more than 8 dims"),
        (lambda: sample((0, 3)), "an empty tensor"),
    ],
)
def test_unsupported_tensors_stay_with_pytorch(make, reason):
    x = make()
    assert_same(torch.compile(lambda x: x * 2, backend="dvm")(x), x * 2)
    assert (dvm.report().regions, reasons()) == ((), {"aten.mul.Tensor": reason})


def test_a_bug_in_a_rule_fails_a_test_and_only_warns_a_user(monkeypatch):
    rule = RULES["aten.tanh.default"]
    monkeypatch.setitem(RULES, "aten.tanh.default", rule._replace(lower=lambda call: None))
    x = sample((5,))
    with pytest.raises(UserWarning, match=r"failed on aten\.tanh"):
        Fused(three_regions, x)
    with pytest.warns(UserWarning, match="The op stays with PyTorch"):
        assert_same(compiled(three_regions, "backend")(x), three_regions(x))
    assert "TypeError" in reasons()["aten.tanh.default"]


def test_a_region_needs_a_tensor_input():
    result = torch.compile(lambda: torch.ones(3) * 2, backend="dvm")()
    assert (result.tolist(), dvm.report().regions) == ([2, 2, 2], ())
    assert "no tensor input" in reasons()["aten.mul.Tensor"]


def test_too_many_axes_to_merge():
    x = sample((3,) * 8)[(slice(2),) * 8]
    assert_same(Fused(torch.exp, x)(x), x.exp())
    assert "axes cannot be merged" in str(dvm.report())


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    x = sample((4,))
    run = torch.compile(lambda x: x.exp() + 1, backend="dvm")
    pair = run(TwoTensor(x, x * 2))
    assert_same((pair.a, pair.b), (x.exp() + 1, (x * 2).exp() + 1))
    tagged = run(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert_same(tagged.as_subclass(torch.Tensor), x.exp() + 1)
    negated = torch.complex(x, x).conj().imag
    assert_same(run(negated), negated.exp() + 1)


def test_sizes_that_depend_on_data():
    def function(x):
        return (x[x > 0] * 2).sum() + x.exp()

    x = sample((9,))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(function, backend="dvm", fullgraph=True)(x), function(x))
    assert "depends on data" in reasons()["aten.mul.Tensor"]


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_checkpointing_and_dropout(device):
    layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.ReLU()).to(
        device
    )

    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).float().sum()

    results, x = [], sample((4, 8), device=device)
    for function in (torch.compile(forward, backend="dvm"), forward):
        torch.manual_seed(1)
        loss = function(x)
        results.append((loss, torch.autograd.grad(loss, list(layer.parameters()))))
    assert_same(*results)
    assert "threshold_backward" in fused_ops()


def test_outputs_alias_and_stay_apart_as_in_eager():
    def function(x, weight):
        y = (x @ weight).relu()
        return y, y[0], y.clone(), x.t(), (x + 0).view(-1)

    x = sample((4, 4))
    y, row, copy, view, flat = torch.compile(function, backend="dvm")(x, sample((4, 4)))
    storages = [t.untyped_storage().data_ptr() for t in (y, row, copy, view, x, flat)]
    assert [storages.index(storage) for storage in storages] == [0, 0, 2, 3, 3, 5]


def test_a_meta_model_shows_its_regions():
    with torch.device("meta"):
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()), torch.empty(3, 8)
    result = torch.compile(model, backend="dvm")(x)
    assert (result.shape, result.device.type) == ((3, 16), "meta")
    assert "gelu" in fused_ops()


def test_the_users_pass_runs_first_and_inductor_keeps_the_rest():
    seen = []

    def users_pass(graph):
        seen.extend(str(node.target) for node in graph.nodes)

    x = sample((5,))
    with dvm.enable():
        run = torch.compile(three_regions, options={"post_grad_custom_post_pass": users_pass})
        assert_same(run(x), three_regions(x))
    assert "aten.tanh.default" in seen
    assert len(dvm.report().regions) == 3


def test_a_cpp_wrapper_gets_no_regions():
    from dvm_graph_fusion._options import Options
    from dvm_graph_fusion._routes.inductor.hooks import fuse_post_grad

    graph = torch.fx.experimental.proxy_tensor.make_fx(three_regions)(sample((5,))).graph
    before = str(graph)
    with torch._inductor.config.patch(cpp_wrapper=True):
        fuse_post_grad(graph, Options())
    assert (str(graph), reasons()) == (before, {"graph": "a C++ wrapper cannot call regions"})


def test_compiling_from_several_threads():
    def work(shift):
        x = sample((6,))
        return torch.compile(lambda x: (x + shift).tanh(), backend="dvm")(x), (x + shift).tanh()

    with ThreadPoolExecutor(3) as pool:
        for actual, expected in pool.map(work, range(3)):
            assert_same(actual, expected)


CACHED = """
import sys, torch, dvm_graph_fusion as dvm
from torch._dynamo.utils import counters
x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
function = lambda x: (x.sin() * 3).sum(1)
for backend in ("dvm", "inductor"):
    for options in ({}, {"noncontiguous": "copy"})[: int(sys.argv[1])]:
        torch.compiler.reset()
        with dvm.enable(**options):
            results = torch.compile(function, backend=backend, dynamic=True)(x), function(x)
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])
        print(counters["aot_autograd"].pop("autograd_cache_hit", 0), end=" ")
fused = {op for region in dvm.report().regions for op in region.ops}
assert {"aten.sin.default", "aten.cos.default"} <= fused
"""


@pytest.mark.slow
def test_a_second_process_hits_the_cache_only_with_the_same_options(tmp_path):
    def hits(variants):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", CACHED, str(variants)]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert hits(1) == ["0", "0"]
    assert hits(2) == ["1", "0", "1", "0"]


WITHOUT_INDUCTOR = """
import sys, torch
from torch._inductor import codecache, config
hooks = lambda: (
    codecache.init_backend_registration,
    vars(codecache.CacheBase)["get_system"],
    vars(config).get("_cache_config_serializer"),
)
before = hooks()
assert torch.compile(lambda x: x * 2 + 1, backend="dvm")(torch.ones(1)) == 3
assert hooks() == before
assert "torch._inductor.codegen.triton" not in sys.modules
"""


@pytest.mark.slow
def test_the_cache_key_does_not_import_inductors_code_generators():
    subprocess.run([sys.executable, "-c", WITHOUT_INDUCTOR], check=True)


def test_report_disassembly_and_script(tmp_path):
    x = sample((6, 40)).t()
    torch.compile(lambda x: (x * 2).softmax(-1).cumsum(0), backend="dvm", dynamic=True)(x)
    report = dvm.report()
    (region,) = report.regions
    assert [line.split()[:2] for line in str(report).splitlines()[2:]] == [
        ["applied", region.name],
        ["declined", "aten.cumsum.default"],
    ]
    assert all(
        word in region.disassemble() for word in ("amax(", "row mode", "fold_sum_f", "exp_f")
    )
    assert Program.from_json(region._program.to_json()) == region._program

    region.write_script(script := tmp_path / "test_region.py")
    output = subprocess.check_output([sys.executable, script], text=True)
    assert "matches" in output
    assert "from dvm_graph_fusion.testing import check_region" in script.read_text()


def test_text_in_a_graph_stays_text():
    @torch.library.custom_op("dvm_test::measure", mutates_args=())
    def measure(x: torch.Tensor, text: str) -> torch.Tensor:
        return x + len(text)

    measure.register_fake(lambda x, text: torch.empty_like(x))
    text = '\'); raise SystemExit\n"""\\'
    result = torch.compile(lambda x: measure(x * 2, text), backend="dvm")(torch.zeros(1))
    assert result.item() == len(text)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_reduce_overhead_replays_cuda_graphs(route):
    from torch._inductor.cudagraph_trees import get_manager

    model = torch.nn.Sequential(
        torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU()
    ).cuda()
    run = compiled(model, route, mode="reduce-overhead")
    for _ in range(4):
        x, results = sample((8, 32), device="cuda"), []
        for function in (run, model):
            loss = function(x).square().mean()
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            results.append([tensor.clone() for tensor in (loss, *gradients)])
        assert_same(*results)
    assert get_manager(0).new_graph_id().id == 2
    assert fused_ops()


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_compiled_autograd_accumulates_gradients(route):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), sample((3, 4))
    once = torch.autograd.grad(model(x).square().sum(), model.parameters())
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = compiled(lambda loss: loss.backward(), route)
        for _ in range(3):
            backward(model(x).square().sum())
    assert_same([weight.grad for weight in model.parameters()], [3 * grad for grad in once])
    assert "mul" in fused_ops()
    assert "graph" not in reasons()
