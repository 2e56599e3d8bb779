"""Values on the NPU target, against eager."""

import copy

import pytest
import strict_dvm
import torch
from random_graphs import long_graphs, random_graph
from strict_npu import calls, fell_back, npu, same
from support import ROUTES, Fused, assert_same, compiled, reasons
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import functional

import dvm_graph_fusion as dvm
from dvm_graph_fusion._frontend.rewrite import fuse_graph
from dvm_graph_fusion._npu_check import command
from dvm_graph_fusion._npu_check.cases import CASES, MODELS
from dvm_graph_fusion._options import Options
from dvm_graph_fusion._routes.graph_function import add_region_call
from dvm_graph_fusion._targets.ascend import ops, stages
from dvm_graph_fusion._targets.ascend.runner import AscendRunner

pytest_plugins = ["strict_npu"]


def test_the_check_passes_every_op_dtype_and_model(capsys):
    assert command.main([]) == 0, capsys.readouterr().out
    rows = sum(len(case.dtypes) for case in CASES) + len(MODELS)
    assert f"{rows} of {rows} ok" in capsys.readouterr().out


def test_the_check_leaves_out_int64_on_a_950(chip, capsys):
    chip.is_950 = True
    assert command.main(["add", "to_int64"]) == 0
    assert "4 of 4 ok" in capsys.readouterr().out


def test_the_check_finds_a_wrong_kernel_an_unfused_op_and_an_error(monkeypatch, capsys):
    kernel = strict_dvm.GraphSplitKernel
    monkeypatch.setattr(kernel, "exp", lambda self, x: self.mul(self._unary("exp", x), 1.05), False)
    monkeypatch.setattr(kernel, "log", lambda self, x: self.no_such_op, False)
    monkeypatch.delitem(ops.NATIVE, "abs")
    assert command.main(["exp", "log", "abs"]) == 1
    out = capsys.readouterr().out
    assert [out.count(word) for word in ("WRONG", "ERROR AttributeError", "NOT FUSED")] == [3, 3, 3]


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_graphs(dynamic, monkeypatch):
    for seed in range(1000, 1015) if dynamic else range(120):
        monkeypatch.setattr(stages, "ROOM", 3584 if seed % 3 else 300)
        function, args = random_graph(seed)
        fused, before = Fused(function, *args, dynamic=dynamic), len(strict_dvm.launched)
        assert_same(fused(*args), function(*args))
        assert len(strict_dvm.launched) - before >= len(fused.programs) > 0, seed
    assert not fell_back()


def test_a_long_region_is_cut_into_several_kernels():
    for function, args in long_graphs():
        fused = Fused(function, *args)
        assert_same(fused(*args), function(*args), rtol=1e-5, atol=1e-4)
        assert max(len(region._machine.last_kernels) for region in fused.regions) > 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_training_through_both_ways_in(route, dynamic):
    def function(x, weight):
        return (functional.silu(x * weight) - x.mean(-1, keepdim=True)).relu()

    fast = compiled(function, route, dynamic=dynamic)
    for rows in (5, 9, 3) if dynamic else (5,):
        args = [npu(rows, 8).requires_grad_(), npu(8).requires_grad_()]
        results, grad = [run(*args) for run in (fast, function)], npu(rows, 8)
        forward = len(strict_dvm.launched)
        assert_same(*([y, *torch.autograd.grad(y, args, grad)] for y in results))
        assert 0 < forward < len(strict_dvm.launched)
    assert {kernel.is_dynamic for kernel in strict_dvm.launched} == {dynamic}
    assert not fell_back()


def test_a_fused_model_trains_and_infers():
    layers = [torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.LayerNorm(8), torch.nn.ReLU(True)]
    eager = torch.nn.Sequential(*layers).to("npu")
    fused = dvm.fuse(copy.deepcopy(eager))
    for _ in range(4):
        x, grad = npu(5, 8), npu(5, 8)
        results = [(model(x), list(model.parameters())) for model in (fused, eager)]
        forward = len(strict_dvm.launched)
        assert_same(
            *([y, *torch.autograd.grad(y, own, grad)] for y, own in results), rtol=1e-4, atol=1e-4
        )
        with torch.no_grad():
            assert_same(fused(x), eager(x), rtol=1e-4, atol=1e-4)
    assert 0 < forward < len(strict_dvm.launched)
    assert dvm.report().callables[-1].replayed == 5
    assert not fell_back() and "fuse" not in reasons()


def test_one_dynamic_kernel_serves_every_shape():
    def function(x):
        return x.sum(0) / (x.shape[0] - 1) + x.new_ones(x.shape[1]).cumsum(0)

    fused = Fused(function, npu(5, 7), dynamic=True)
    for shape in [(5, 7), (3, 11), (40, 2)]:
        x = npu(*shape)
        assert_same(fused(x), function(x))
    assert len(strict_dvm.launched) == 3
    assert len(set(strict_dvm.launched)) == 1


def test_capture_gets_a_static_kernel_for_each_shape_and_number(chip):
    def function(x, scale):
        return x.mean(0) * scale

    chip.is_capturing = True
    fused = Fused(function, npu(5, 7), torch.tensor(2.0), dynamic=True)
    for rows, scale in [(5, 2.0), (5, 3.0), (6, 3.0), (5, 2.0)]:
        args = npu(rows, 7), torch.tensor(scale)
        assert_same(fused(*args), function(*args))
    assert len(set(strict_dvm.launched)) == 3


def test_loads():
    same(lambda a, b, c: a + b + c, npu(6, 8), npu(12, 10)[::2, 1:9], npu(6, 16)[:, ::2])
    assert [call for call in calls() if "load" in call] == ["load", "view_load", "load"]


def test_a_static_kernel_is_not_reused_for_other_strides():
    fused = Fused(lambda x: x + 1, npu(4, 6))
    for x in (npu(4, 6), npu(4, 9)[:, :6], npu(4, 7)[:, 1:], npu(6, 4).T, npu(6).expand(4, 6)):
        torch.testing.assert_close(fused(x), x + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_linear_layer_and_what_follows_are_one_kernel_without_a_reshape(dtype):
    def function(x, weight, bias, skip):
        return functional.linear(x, weight, bias).relu() + skip

    shapes = [(2, 5, 16), (8, 16), (8,), (2, 5, 8)]
    same(function, *(npu(*shape, dtype=dtype) for shape in shapes))
    assert "matmul_nt_bias" in calls()
    assert "reshape" not in calls()


def test_a_scaled_product_and_an_outer_product():
    def scaled(bias, a, b):
        return torch.addmm(bias, a, b, beta=0.5, alpha=2).relu()

    halves = [torch.randint(-3, 4, s).half().to("npu") for s in [(4, 6), (4, 8), (8, 6)]]
    same(scaled, *halves)
    assert "matmul_nn" in calls()
    strict_dvm.launched.clear()
    same(lambda a, b: (a @ b).relu(), npu(4, 1), npu(1, 6))
    assert "mul" in calls()


@pytest.mark.parametrize("shapes", [[(2, 3, 4, 8), (8, 6)], [(2, 3, 4, 8), (2, 3, 8, 6)]])
@pytest.mark.parametrize("op_by_op", [False, True])
def test_matmul_that_is_not_decomposed_as_with_torch_npu(shapes, op_by_op, chip):
    a, b = (torch.randint(-3, 4, shape).half().to("npu") for shape in shapes)
    relu, matmul = torch.ops.aten.relu.default, torch.ops.aten.matmul.default
    graph = torch.fx.symbolic_trace(lambda a, b: relu(matmul(a, b)))
    FakeTensorProp(graph).propagate(a, b)
    (program,) = fuse_graph(graph.graph, Options(), add_region_call, donate=False).programs
    assert program.origins == ("aten.matmul.default", "aten.relu.default")
    chip.has_plain_formats = not op_by_op
    assert_same(AscendRunner(program).callable()(a, b), [(a @ b).relu()])
    assert calls() == ([] if op_by_op else ["load", "load", "matmul_nn", "cast", "maximum", "cast"])


def test_sums_are_made_in_float32():
    x = torch.full((4096,), 30.0, dtype=torch.float16).to("npu")
    same(lambda x: x.mean(), x)
    assert calls() == ["load", "cast", "sum", "div", "cast"]


def test_powers_of_a_negative_number():
    same(lambda x: (-2.0) ** x.round(), npu(4, 6))


def test_outputs_that_are_inputs_constants_or_each_other():
    def function(x):
        doubled = x * 2
        return (
            x.clone(),
            doubled,
            doubled.clone(),
            torch.full_like(x, 3) + 1,
            x.new_ones(6) < doubled,
        )

    x = npu(4, 6)
    outputs = Fused(function, x)(x)
    assert_same(outputs, function(x))
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 6


def test_a_reshaped_result_may_be_modified_in_place():
    x = npu(4, 6).requires_grad_()
    compiled(lambda x: (x * x).sum(1), "backend")(x).add_(1).sum().backward()
    assert_same(x.grad, 2 * x.detach())


def test_a_region_disassembles_and_writes_its_script(tmp_path):
    (region,) = same(lambda x: x.exp(), npu(4, 9)[:, :6]).regions
    assert "kernel 0: view_load exp" in region.disassemble()
    region.write_script(tmp_path / "region.py")
    exec((tmp_path / "region.py").read_text(), {"__name__": "__main__"})
    assert strict_dvm.launched[1].calls == ["view_load", "exp"]
