"""Values: npu tensors in host memory, and kernels run by the strict interpreter."""

import sys
import threading

import pytest
import strict_dvm
import torch
from npu_rigs import cpu_device
from random_graphs import long_graphs, random_graph
from support import ROUTES, Fused, assert_same, compiled, reasons
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import functional

import dvm_graph_fusion as dvm
from dvm_graph_fusion._ascend import check, ops, runner, stages, toolkit
from dvm_graph_fusion._ascend.cases import CASES, MODELS
from dvm_graph_fusion._ascend.runner import AscendRunner
from dvm_graph_fusion._frontend.rewrite import fuse_graph
from dvm_graph_fusion._ir.program import Output, Program, Value
from dvm_graph_fusion._options import Options
from dvm_graph_fusion._routes.codegen import add_region_call
from dvm_graph_fusion._routes.inductor import fuse_post_grad

cpu_device.install()
aten = torch.ops.aten
load_from_torch_npu = toolkit.load


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    chip = strict_dvm.chip
    chip.is_950 = chip.is_capturing = False
    chip.has_plain_formats = True
    strict_dvm.launched.clear()

    def load():
        return toolkit.Toolkit(
            strict_dvm,
            chip.is_950,
            is_capturing=lambda: chip.is_capturing,
            has_plain_format=lambda _: chip.has_plain_formats,
            drain_queue=strict_dvm.queued.clear,
        )

    monkeypatch.setattr(toolkit, "load", load)
    return chip


def npu(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 2).to(dtype).to("npu")


def calls():
    return [call for kernel in strict_dvm.launched for call in kernel.calls]


def fell_back():
    return [detail for detail in reasons().values() if detail.startswith("ran op by op")]


def same(function, *args, dynamic=False, left=(), launches=1, **tolerances):
    fused = Fused(function, *args, dynamic=dynamic)
    assert_same(fused(*args), function(*args), **tolerances)
    assert [name.split(".")[1] for name in fused.left] == list(left), fused.declined
    assert len(strict_dvm.launched) == launches
    assert not fell_back()
    return fused


def test_the_check_passes_every_op_dtype_and_model(capsys):
    assert check.main([]) == 0, capsys.readouterr().out
    rows = sum(len(case.dtypes) for case in CASES) + len(MODELS)
    assert f"{rows} of {rows} ok" in capsys.readouterr().out


def test_the_check_leaves_out_int64_on_a_950(chip, capsys):
    chip.is_950 = True
    assert check.main(["add", "to_int64"]) == 0
    assert "4 of 4 ok" in capsys.readouterr().out


def test_the_check_finds_a_wrong_kernel_an_unfused_op_and_an_error(monkeypatch, capsys):
    kernel = strict_dvm.GraphSplitKernel
    monkeypatch.setattr(kernel, "exp", lambda self, x: self.mul(self._unary("exp", x), 1.05), False)
    monkeypatch.setattr(kernel, "log", lambda self, x: self.no_such_op, False)
    monkeypatch.delitem(ops.NATIVE, "abs")
    assert check.main(["exp", "log", "abs"]) == 1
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
    graph = torch.fx.symbolic_trace(lambda a, b: aten.relu.default(aten.matmul.default(a, b)))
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


HALF = torch.float16


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (torch.sin, [((4,), torch.float32)], "no sin"),
        (torch.mul, [((4,), torch.int64)] * 2, "no mul in int64"),
        (torch.maximum, [((4,), torch.int32)] * 2, "no maximum in int32"),
        (torch.sum, [((4,), torch.int32)], "no sum in int64"),
        (torch.bitwise_and, [((4,), torch.int32)] * 2, "no and in int32"),
        (torch.eq, [((4,), torch.bool)] * 2, "no eq in bool"),
        (torch.exp, [((4,), torch.float64)], "float64"),
        (torch.mm, [((4, 4), torch.float32)] * 2, "only float16 and bfloat16"),
        (torch.mm, [((2, 65281), HALF), ((65281, 2), HALF)], "over 65280"),
        (torch.addmm, [((1,), HALF), ((4, 4), HALF), ((4, 4), HALF)], "bias"),
        (torch.exp, [((1,) * 8 + (2,), torch.float32)], "more than 8 dims"),
        (torch.exp, [((0, 3), torch.float32)], "empty"),
    ],
)
def test_what_is_outside_the_rules_stays_with_pytorch(function, args, reason):
    tensors = [npu(*shape, dtype=dtype) for shape, dtype in args]
    fused = Fused(lambda *tensors: function(*tensors), *tensors)
    assert not fused.programs
    assert reason in fused.declined[0][1]


def test_the_rules_follow_the_chip(chip):
    def function(a, b, counts):
        return (a @ b).relu(), counts + 1

    args = npu(4, 8, dtype=HALF), npu(8, 6, dtype=HALF), npu(4, dtype=torch.int64)
    same(function, *args, dynamic=True, left=["mm"], launches=2)
    strict_dvm.launched.clear()
    chip.is_950 = True
    same(function, *args, dynamic=True, left=["add"])


def _program(op, dtype, shape=(4,), result_shape=None):
    result_shape = shape if result_shape is None else result_shape
    attr = (0,) if op == "sum" else ()
    values = (Value("tensor", (), shape, dtype, (0,)), Value(op, (0,), result_shape, dtype, attr))
    return Program("npu:0", values, (Output(1, torch.empty(result_shape).stride()),))


@pytest.mark.parametrize(
    ("program", "function", "reason"),
    [
        (_program("sum", "float16", (4,), (1,)), lambda x: x.sum(0, True), "sum in float16"),
        (_program("exp", "bfloat16"), torch.exp, "exp in bfloat16"),
        (_program("exp", "float32", (1,) * 12), torch.exp, "more than 8 dims"),
        (_program("sin", "float32"), torch.sin, "no sin"),
    ],
)
def test_a_whole_program_is_checked_again_before_the_builder(program, function, reason):
    x = npu(*program.values[0].shape, dtype=getattr(torch, program.values[0].dtype))
    assert_same(AscendRunner(program).callable()(x), [function(x)])
    assert not strict_dvm.launched
    assert reason in fell_back()[0]


@pytest.mark.parametrize("wrong", [npu(3), npu(4, dtype=HALF), torch.ones(4)])
def test_a_tensor_that_the_kernel_would_misread_is_an_error(wrong):
    with pytest.raises(ValueError, match=r"argument 0 .* must have"):
        AscendRunner(_program("exp", "float32")).callable()(wrong)


def test_what_only_a_call_can_show_goes_op_by_op(chip):
    def function(x):
        return (x[2:] + 1).sum(1)

    def assert_op_by_op(x, reason):
        assert_same(fused(x), function(x))
        assert not strict_dvm.launched
        assert any(reason in entry.detail for entry in dvm.report().declined)

    fused = Fused(function, npu(6, 3), dynamic=True)
    assert_op_by_op(npu(2, 3), "empty")
    torch.use_deterministic_algorithms(True)
    try:
        assert_op_by_op(npu(6, 3), "not deterministic")
    finally:
        torch.use_deterministic_algorithms(False)
    chip.has_plain_formats = False
    assert_op_by_op(npu(6, 3), "Ascend-only format")


def test_without_torch_npus_builder_nothing_is_fused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(toolkit, "load", load_from_torch_npu)
    fused = Fused(lambda x: x + 1, npu(4))
    assert "DVM builder cannot be imported" in fused.declined[0][1]


def test_a_regions_kernels_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(runner, "MAX_KERNELS", 2)
    ascend = AscendRunner(_program("exp", "float32", (3, 4)))
    for width in range(5, 10):
        ascend.callable()(npu(3, width)[:, :4])
    assert [kernel.launch for kernel in ascend._kernels.values()] == strict_dvm.launched[-2:]


def test_a_region_disassembles_and_writes_its_script(tmp_path):
    (region,) = same(lambda x: x.exp(), npu(4, 9)[:, :6]).regions
    assert "kernel 0: view_load exp" in region.disassemble()
    region.write_script(tmp_path / "region.py")
    exec((tmp_path / "region.py").read_text(), {"__name__": "__main__"})
    assert strict_dvm.launched[1].calls == ["view_load", "exp"]


# Each of the following goes wrong in torch_npu's own graph fusion.


@pytest.mark.parametrize("route", ROUTES)
def test_a_region_reads_an_input_before_it_is_overwritten(route):
    def function(a, b):
        result = a.exp() + b
        a.copy_(b)
        return result

    a, b = npu(4, 6), npu(4, 6)
    expected = a.exp() + b
    assert_same([compiled(function, route)(a, b), a], [expected, b])
    assert "exp" in calls()


def test_a_transposed_operand_is_read_plainly_by_other_ops():
    a, b = (torch.randint(-3, 4, (8, 8)).half().to("npu") for _ in range(2))
    same(lambda a, b: a @ b + b, a, b.T)
    assert "matmul_nt" in calls()


@pytest.mark.parametrize("route", ROUTES)
def test_the_branches_of_cond_and_ops_left_to_pytorch(route):
    def function(x, flag):
        y = torch.cond(flag, lambda x: x.exp() + 1, lambda x: x.abs() * 2, (x * 3,))
        return y.cumsum(0) - x

    fast, x = compiled(function, route, fullgraph=True), npu(4, 6)
    for flag in (True, False):
        expected = ((x * 3).exp() + 1 if flag else (x * 3).abs() * 2).cumsum(0) - x
        assert_same(fast(x, torch.tensor(flag)), expected)
    assert calls()


def test_two_threads_build_and_launch_their_own_regions():
    x, results = npu(4, 6), {}
    fused = {n: Fused(lambda x: x * n + 1, x) for n in (2, 3)}  # noqa: B023
    threads = [threading.Thread(target=lambda n=n: results.update({n: fused[n](x)})) for n in fused]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_same([results[2], results[3]], [x * 2 + 1, x * 3 + 1])


def test_cpu_tensors_never_reach_the_builder():
    same(lambda x, y: (x.exp(), y.exp() + 1), npu(4), torch.randn(4))
    assert calls() == ["load", "exp"]


def test_where_promotes_its_branches():
    same(lambda a, b: torch.where(a > 0, a, b), npu(4, 6, dtype=HALF), npu(4, 6))


def test_a_size_argument_before_a_transposed_operand(chip):
    def function(x, a, b):
        return x * x.shape[0] + a @ b

    chip.is_950 = True
    args = [torch.randint(-3, 4, s).half().to("npu") for s in [(5, 6), (5, 8), (6, 8)]]
    same(function, args[0], args[1], args[2].T, dynamic=True)
    assert "matmul_nt" in calls()


def test_sub_with_alpha_and_isfinite():
    x = torch.tensor([1.0, float("inf"), -float("inf"), float("nan")]).to("npu")
    same(lambda a, b: torch.ops.aten.isfinite(torch.sub(a, b, alpha=3)), x, npu(4))
    strict_dvm.launched.clear()
    same(lambda a, b: torch.sub(a, b, alpha=3), x, npu(4))


def test_a_cpp_wrapper_gets_no_regions():
    graph = make_fx(lambda x: x.exp() + 1, tracing_mode="fake")(npu(4)).graph
    with config.patch(cpp_wrapper=True):
        fuse_post_grad(graph, Options())
    assert "dvm" not in str(graph)
    assert "C++ wrapper" in reasons()["graph"]


def test_an_existing_pass_nested_switches_and_a_late_backward():
    seen, x = [], npu(4, 6).requires_grad_()
    options = {"post_grad_custom_post_pass": seen.append}
    with dvm.enable():
        with dvm.enable():
            pass
        y = torch.compile(lambda x: x.exp() * x, options=options)(x)
    y.backward(torch.ones_like(y))
    assert len(seen) == len(strict_dvm.launched) == 2
    assert_same(x.grad, (x.exp() * (x + 1)).detach())


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 1, 3, 2), (0, 3, 1, 2)])
def test_a_permuted_result_costs_no_copy(order):
    def function(x, bias):
        return (x + bias[:, None, None]).relu(), x.sum((0, 2, 3))

    x = npu(3, 4, 5, 6).permute(order)
    args = x, npu(x.shape[1])
    fused = same(function, *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(*args)
    assert not {"aten::clone", "aten::new_empty_strided"} & {e.name for e in profile.events()}


def test_the_noncontiguous_option_is_used():
    x = npu(4, 9)[:, :6]
    assert_same(Fused(lambda x: x.exp(), x, noncontiguous="copy")(x), x.exp())
    assert calls() == ["load", "exp"]


def test_a_failed_build_leaves_no_kernel_behind(monkeypatch):
    program = _program("exp", "float32")
    ascend, x = AscendRunner(program), npu(4)
    run = ascend.callable()
    with monkeypatch.context() as patch:
        patch.setattr(strict_dvm.GraphSplitKernel, "setup", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(x)
    assert not ascend._kernels
    assert_same(run(x), [x.exp()])
