"""Constant folding, packing and registered patterns."""

import pytest
import torch
from helpers import Net, applied, assert_matches, count_ops, declined, freeze, trace
from torch import nn
from torch._inductor import config
from torch._inductor.fx_passes import freezing_patterns as stock
from torch._inductor.pattern_matcher import Arg, CallFunction

import inductor_freezing_patterns as ifp

aten = torch.ops.aten
needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


def test_tables_from_weights_and_sizes_are_folded(device):
    net = Net(lambda m, x: x * (torch.arange(5)[:, None] * m.w).cos(), w=torch.rand(4))
    after = freeze(net, torch.randn(5, 4)).after
    assert (after["iota"], after["cos"], after["mul"]) == (0, 0, 1)


def test_a_table_for_16_bit_arithmetic_is_stored_unrounded(device):
    net = Net(lambda m, x: x * m.w.cos().to(x.dtype)[None], w=torch.rand(4))
    _, after, gm = freeze(net, torch.randn(5, 4).bfloat16())
    assert (after["cos"], [buffer.dtype for buffer in gm.buffers()]) == (0, [torch.float32])


def test_huge_results_are_not_stored():
    net = Net(lambda m, x: x + m.w[:, None] * m.w, w=torch.rand(1100))
    assert freeze(net, torch.randn(1)).after["mul"] == 1


@torch.library.custom_op("freezing_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def test_operators_of_other_libraries_still_run():
    net = Net(lambda m, x: x + opaque(m.w), w=torch.rand(4))
    assert freeze(net, torch.randn(4)).after["opaque"] == 1


@needs_mkl
def test_weights_are_packed_and_a_shared_one_only_once():
    net = Net(lambda m, x: m.a(m.a(m.conv(x).relu())), conv=nn.Conv2d(4, 4, 1), a=nn.Linear(4, 4))
    x = torch.randn(2, 4, 4, 4)
    gm = trace(net, x)
    ifp.freezing_passes(gm, [x])
    ops = count_ops(gm)
    assert (ops["_convolution_pointwise"], ops["_mkl_linear"]) == (1, 2)
    assert sum(buffer.is_mkldnn for buffer in gm.buffers()) == 2
    assert_matches(gm(x), net(x))


@needs_mkl
@pytest.mark.parametrize(("choice", "op"), [(True, "_linear_pointwise"), (False, "_mkl_linear")])
def test_choosing_onednn_for_linears(choice, op):
    after = freeze(nn.Linear(8, 8), torch.randn(2, 3, 8), pack=True, onednn_linear=choice).after
    assert after[op] == 1


@pytest.mark.parametrize("addend", [lambda y: (y, 2), lambda y: (1.0, 1)], ids=["alpha", "float"])
def test_an_addition_after_a_packed_linear(addend):
    def forward(m, x, y):
        other, alpha = addend(y)
        return torch.add(m.a(x), other, alpha=alpha)

    net, args = Net(forward, a=nn.Linear(4, 4, bias=False)), (torch.randn(3, 4), torch.randn(4))
    after = freeze(net, *args, pack=True, onednn_linear=True, fold_linear=False).after
    assert after["_linear_pointwise"] == after["add"] == 1


@pytest.mark.parametrize(("then", "reshapes"), [(torch.add, 2), (torch.mul, 0)])
def test_a_bfloat16_residual_is_kept_out_of_the_packed_linear(then, reshapes):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 kernels for this processor")
    net = Net(lambda m, x: then(m.a(x), x), a=nn.Linear(4, 4)).bfloat16()
    after = freeze(net, torch.randn(2, 3, 4).bfloat16(), tolerance=2e-2, pack=True).after
    assert (after["_linear_pointwise"], after["reshape"]) == (1, reshapes)


def test_stock_folds_never_run_even_once_registered():
    stock.lazy_init()
    net = Net(lambda m, x: (x @ m.v * 2.0, x @ m.w), v=torch.randn(4, 4), w=torch.randn(4, 4))
    with config.patch({"cpp.enable_concat_linear": True, "enable_linear_binary_folding": True}):
        after = freeze(net, torch.randn(3, 4), merge_linears=False, fold_linear=False).after
    assert (after["mm"], after["mul"]) == (2, 1)


def test_patterns_run_in_pass_order_and_obey_their_check():
    calls = []
    for number in (7, 0, 2):
        pattern = CallFunction(aten.sin.default, Arg())
        check = lambda match, number=number: number != 2  # noqa: E731
        register = ifp.register_freezing_graph_pattern(pattern, check, pass_number=number)
        register(lambda match, x, number=number: calls.append(number))
    freeze(Net(lambda m, x: x.sin()), torch.randn(4))
    assert calls == [0, 7]


def test_a_binary_folding_pattern_alternates_with_the_other_folds():
    times = CallFunction(aten.mul.Tensor, Arg(), Arg())

    @ifp.register_binary_folding_pattern(CallFunction(aten.abs.default, times))
    def move_abs_inward(match, x, constant):
        match.replace_by_example(lambda x, c: x.abs() * c.abs(), [x, constant])

    @ifp.register_binary_folding_pattern(
        CallFunction(aten.mul.Tensor, times, Arg()),
        extra_check=lambda match: all(arg.op == "get_attr" for arg in match.args[1:]),
    )
    def join_factors(match, x, first, second):
        match.replace_by_example(lambda x, a, b: x * (a * b), [x, first, second])

    net = Net(lambda m, x: ((x * m.c).abs() * m.c) * m.c * m.c, c=torch.randn(4))
    before, after, _ = freeze(net, torch.randn(4))
    assert (before["mul"], after["mul"]) == (4, 1)
    assert applied("registered pattern") == 4


def test_a_pattern_that_never_settles_is_an_error():
    @ifp.register_binary_folding_pattern(CallFunction(aten.maximum.default, Arg(), Arg()))
    def swap(match, a, b):
        match.output_node().args = (b, a)

    with pytest.raises(RuntimeError, match="keep changing"):
        freeze(Net(lambda m, x: x.maximum(x.sin())), torch.randn(4))


def test_a_refusal_is_reported_once():
    net = Net(lambda m, x: (m.a(x) * 2, m.b(x.sin()) / 0), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    freeze(net, torch.randn(3, 4))
    assert [entry.count for entry in ifp.report().declined] == [1]
    assert "not finite" in declined("fold_linear")


def test_bad_arguments_are_named():
    x = torch.randn(4)
    pattern = CallFunction(aten.sin.default, Arg())
    with pytest.raises(ValueError, match="pass_number"):
        ifp.register_freezing_graph_pattern(pattern, pass_number=-1)
    with pytest.raises(TypeError, match="CallFunction"):
        ifp.register_binary_folding_pattern(lambda match: None)
    with pytest.raises(TypeError, match="GraphModule"):
        ifp.freezing_passes(nn.Linear(4, 4), [x])
    with pytest.raises(ValueError, match="takes 1 inputs"):
        ifp.freezing_passes(trace(torch.sin, x), [])
    with pytest.raises(ValueError, match="make_fx"):
        ifp.freezing_passes(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))), [x])
    with pytest.raises(ValueError, match="functionalize"):
        ifp.freezing_passes(torch.fx.experimental.proxy_tensor.make_fx(torch.relu_)(x), [x])
