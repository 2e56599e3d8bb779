"""Each of these goes wrong in torch_npu's own graph fusion."""

import threading

import pytest
import strict_dvm
import torch
from strict_npu import HALF, calls, npu, one_op_program, same
from support import ROUTES, Fused, assert_same, compiled, reasons
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx

import dvm_graph_fusion as dvm
from dvm_graph_fusion._options import Options
from dvm_graph_fusion._routes.inductor.hooks import fuse_post_grad
from dvm_graph_fusion._targets.ascend.runner import AscendRunner

pytest_plugins = ["strict_npu"]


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
    program = one_op_program("exp", "float32")
    ascend, x = AscendRunner(program), npu(4)
    run = ascend.callable()
    with monkeypatch.context() as patch:
        patch.setattr(strict_dvm.GraphSplitKernel, "setup", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(x)
    assert not ascend._kernels
    assert_same(run(x), [x.exp()])
