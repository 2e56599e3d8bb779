"""Large float32 products on the CPU go to oneDNN. Here they do so on any maker's processor."""

import contextlib
import itertools
import math

import pytest
import torch
from support import Fused, assert_same, check, compiled, reasons
from torch._dynamo.utils import counters

import dvm_graph_fusion as dvm
from dvm_graph_fusion import _compat
from dvm_graph_fusion._runtime.region import region_for
from dvm_graph_fusion._targets.cpu import onednn, products

pytestmark = pytest.mark.skipif(not _compat.has_onednn_linear(), reason="torch has no oneDNN")

EXACT = {"rtol": 0, "atol": 0}
ROWS, DEPTH, COLUMNS = 37, 50, 41


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The operands of each call of oneDNN, which now takes small products too."""
    seen, linear = [], _compat.onednn_linear

    def spy(x, weight, bias):
        assert x.is_contiguous() and (weight.is_contiguous() or weight.t().is_contiguous())
        seen.append((x, weight, bias))
        return linear(x, weight, bias)

    monkeypatch.setattr(_compat, "onednn_linear", spy)
    monkeypatch.setattr(onednn, "IS_FASTER", True)
    monkeypatch.setattr(onednn, "SET_VARIABLES", [])
    monkeypatch.setattr(onednn, "_shapes", set())
    monkeypatch.setattr(onednn, "LEAST_WORK", 1000)
    monkeypatch.setattr(onednn, "LEAST_USES_OF_A_COPY", 32)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield seen
    torch.set_num_threads(threads)


def whole(*shape):
    """Their products are exact in any order."""
    return torch.randint(-9, 10, shape).float()


LAYOUTS = {
    "rows": whole,
    "columns": lambda *shape: whole(*shape[:-2], shape[-1], shape[-2]).mT,
    "offset": lambda *shape: whole(math.prod(shape) + 1)[1:].view(shape),
    "sliced": lambda *shape: whole(*shape[:-1], shape[-1] + 3)[..., 2:-1],
    "stepped": lambda *shape: whole(*shape[:-1], shape[-1] * 2)[..., ::2],
    "expanded": lambda *shape: whole(shape[-1]).expand(shape),
}
DENSE = ("rows", "columns", "offset")


@pytest.mark.parametrize(("left", "right"), list(itertools.product(LAYOUTS, repeat=2)))
def test_any_layout_is_right_and_the_right_operand_is_read_where_it_is(left, right, calls):
    a, b = LAYOUTS[left](ROWS, DEPTH), LAYOUTS[right](DEPTH, COLUMNS)
    check(lambda a, b: a @ b, a, b, **EXACT)
    assert [weight.data_ptr() for _, weight, _ in calls] == [b.data_ptr()] * (right in DENSE)
    assert right in DENSE or "not dense" in reasons()[onednn.REPORTED_AS]


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", ["rows", "columns", "shared"])
def test_a_batch_is_done_a_matrix_at_a_time(left, right, calls):
    shared = whole(DEPTH, COLUMNS).expand(3, -1, -1)
    b = shared if right == "shared" else LAYOUTS[right](3, DEPTH, COLUMNS)
    check(lambda a, b: a.bmm(b), LAYOUTS[left](3, ROWS, DEPTH), b, **EXACT)
    assert len(calls) == 3


@pytest.mark.parametrize("shape", [(COLUMNS,), (1,), (), (ROWS, 1), (ROWS, COLUMNS)])
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 1), (2, -3)])
def test_a_bias_and_scales(shape, beta, alpha, calls):
    bias = whole(*shape, 2)[..., 0] if beta else torch.full(shape, math.nan)
    operands = bias, whole(ROWS, DEPTH), whole(DEPTH, COLUMNS)
    check(lambda *x: torch.addmm(*x, beta=beta, alpha=alpha), *operands, **EXACT)
    ((_, _, passed),) = calls
    assert (passed is not None) == (shape == (COLUMNS,) and beta == 1)


@pytest.mark.parametrize("sums_in_blocks", [False, True])
@pytest.mark.parametrize("right", ["rows", "columns"])
@pytest.mark.parametrize("left", ["rows", "columns"])
@pytest.mark.parametrize("sizes", [(37, 49, 41), (301, 15, 64), (65, 33, 129), (33, 97, 257)])
def test_long_sums_and_large_copies_go_a_block_at_a_time(
    sizes, left, right, sums_in_blocks, calls, monkeypatch
):
    monkeypatch.setattr(onednn, "BLOCK", 32)
    monkeypatch.setattr(onednn, "SUMS_IN_BLOCKS", sums_in_blocks)
    monkeypatch.setattr(products, "MAX_SCRATCH", 2048)
    rows, depth, columns = sizes
    bias, a, b = whole(columns), LAYOUTS[left](rows, depth), LAYOUTS[right](depth, columns)
    check(lambda *x: torch.addmm(*x), bias, a, b, **EXACT)
    is_whole = depth <= 32 or (sums_in_blocks and right == "columns")
    assert calls and all(x.shape[1] == depth if is_whole else x.shape[1] <= 32 for x, *_ in calls)
    given = {x.untyped_storage().data_ptr() for x in (a, b)}
    copies = [x for call in calls for x in call[:2] if x.untyped_storage().data_ptr() not in given]
    assert all(copy.numel() <= max(2048, 32 * depth * is_whole) for copy in copies)


@pytest.mark.parametrize(
    ("sizes", "layouts", "reason"),
    [
        ((15, 50, 41), ("rows", "rows"), "few rows, and a row-major"),
        ((37, 50, 31), ("columns", "rows"), "few columns"),
        ((31, 2000, 41), ("rows", "columns"), "pieces would be copied"),
        ((4, 2000, 8), ("rows", "columns"), "few results"),
    ],
)
def test_mkl_keeps_what_it_does_faster(sizes, layouts, reason, calls, monkeypatch):
    monkeypatch.setattr(onednn, "SUMS_IN_BLOCKS", False)
    monkeypatch.setattr(onednn, "LEAST_WORK", 10000)
    a, b = LAYOUTS[layouts[0]](*sizes[:2]), LAYOUTS[layouts[1]](*sizes[1:])
    check(lambda a, b: a @ b, a, b, **EXACT)
    assert not calls and reason in reasons()[onednn.REPORTED_AS]


@pytest.mark.parametrize("right", ["rows", "columns"])
def test_nan_and_infinity_reach_only_their_rows_and_columns(right, calls):
    bias, a, b = whole(COLUMNS), whole(ROWS, DEPTH), LAYOUTS[right](DEPTH, COLUMNS)
    a[3, -1], a[-1, 0], a[5] = math.nan, math.inf, 0
    b[7, -1], bias[2] = -math.inf, math.inf
    check(lambda *x: torch.addmm(*x), bias, a, b, **EXACT)
    assert calls


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        *[(s, torch.float32) for s in [(0, 50, 50), (50, 0, 50), (50, 50, 0), (9, 9, 9)]],
        *[((50, 50, 50), dtype) for dtype in (torch.float64, torch.bfloat16, torch.int64)],
    ],
)
def test_empty_and_small_products_and_other_dtypes_stay_with_pytorch(sizes, dtype, calls):
    a, b = whole(*sizes[:2]).to(dtype), whole(*sizes[1:]).to(dtype)
    check(lambda a, b: a @ b, a, b, left=["mm"], **EXACT)
    assert not calls


@pytest.mark.parametrize("depth", [300, 3000, 30000])
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_the_error_does_not_grow_with_the_sum_and_the_bits_repeat(depth, right, calls):
    a, b = torch.randn(64, depth), LAYOUTS[right](depth, 64).normal_()
    fused, truth = Fused(lambda a, b: a @ b, a, b), a.double() @ b.double()
    result = fused(a, b)
    assert calls and (result - truth).norm() / truth.norm() < 8 * torch.finfo(torch.float32).eps
    assert torch.equal(fused(a.clone(), b.clone()), result)


@contextlib.contextmanager
def changed(getter, setter, value):
    before = getter()
    setter(value)
    try:
        yield
    finally:
        setter(before)


def precision(name):
    return changed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, name)


SETTINGS = {
    "no oneDNN": (
        lambda: changed(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
        "enabled",
    ),
    "medium": (lambda: precision("medium"), "precision"),
    "high": (lambda: precision("high"), None),
    "deterministic": (
        lambda: changed(
            torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
        ),
        None,
    ),
    "autocast": (lambda: torch.autocast("cpu"), None),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_call_follows_the_settings(name, calls):
    setting, reason = SETTINGS[name]
    a, b = whole(ROWS, DEPTH), whole(DEPTH, COLUMNS)
    fused, expected = Fused(lambda a, b: a @ b, a, b), a @ b
    fused(a, b)
    with setting():
        assert_same(fused(a, b), expected, **EXACT)
    assert len(calls) == (1 if reason else 2)
    assert not reason or reason in reasons()[onednn.REPORTED_AS]


def test_a_variable_that_changes_either_library_is_respected(calls, monkeypatch):
    monkeypatch.setattr(onednn, "SET_VARIABLES", ["MKL_CBWR"])
    check(lambda a, b: a @ b, whole(ROWS, DEPTH), whole(DEPTH, COLUMNS), **EXACT)
    assert not calls and "MKL_CBWR" in reasons()[onednn.REPORTED_AS]


def test_more_threads_need_more_work(calls):
    a, b = whole(16, 2), whole(2, 32)
    fused = check(lambda a, b: a @ b, a, b, **EXACT)
    torch.set_num_threads(4)
    assert_same(fused(a, b), a @ b, **EXACT)
    assert len(calls) == 1


@pytest.mark.parametrize("options", [{"deny": "mm"}, {"max_regions": 0}])
def test_the_options_leave_a_product_with_pytorch(options, calls):
    a, b = whole(ROWS, DEPTH), whole(DEPTH, COLUMNS)
    fused = Fused(lambda a, b: (a @ b).relu(), a, b, **options)
    assert_same(fused(a, b), (a @ b).relu(), **EXACT)
    assert "aten.mm.default" in fused.left and not calls


def test_only_so_many_shapes_get_code_of_their_own(calls, monkeypatch):
    monkeypatch.setattr(onednn, "MAX_SHAPES", 3)
    monkeypatch.setattr(onednn, "WORK_FOR_ANY_SHAPE", 100 * DEPTH * COLUMNS)
    b = whole(DEPTH, COLUMNS)
    fused = Fused(lambda a, b: a @ b, whole(ROWS, DEPTH), b, dynamic=True)
    for rows in (0, 1, 20, 21, 22, 23, 20, 23, 100):
        a = whole(rows, DEPTH)
        assert_same(fused(a, b), a @ b, **EXACT)
    assert [len(x) for x, _, _ in calls] == [20, 21, 22, 20, 100]
    assert "over 3 shapes" in reasons()[onednn.REPORTED_AS]


def layers(x, first, bias, second):
    return torch.nn.functional.linear(x, first, bias).relu() @ second


@pytest.mark.parametrize("route", ["fuse", "backend"])
def test_training_uses_it_both_ways_and_sees_new_weights(route, calls):
    shapes = (2, 20, 33), (34, 33), (34,), (34, 35)
    leaves, tangent = [whole(*shape).requires_grad_() for shape in shapes], whole(2, 20, 35)
    ours = compiled(layers, route)

    def step(function):
        result = function(*leaves)
        return result, torch.autograd.grad(result, leaves, tangent)

    for _ in range(2):
        assert_same(step(ours), step(layers), **EXACT)
        leaves[1].data.neg_()  # which no version counter shows
    ours = dvm.fuse(layers) if route == "fuse" else ours
    step(ours)
    step(ours)
    calls.clear()
    dvm.report(clear=True)
    assert_same(step(ours), step(layers), **EXACT)
    counts = {entry.subject: entry.count for entry in dvm.report().applied}
    assert len(calls) == counts[onednn.REPORTED_AS] == 6


@pytest.mark.parametrize("route", ["fuse", "backend"])
def test_operands_that_do_not_match_raise_an_error(route):
    ours = compiled(lambda a, b: a @ b, route)
    ours(whole(ROWS, DEPTH), whole(DEPTH, COLUMNS))
    for right in (whole(DEPTH + 1, COLUMNS), whole(DEPTH, COLUMNS).double()):
        with pytest.raises(RuntimeError):
            ours(whole(ROWS, DEPTH), right)


def test_a_cached_graph_gives_eagers_bits_on_another_processor(calls, monkeypatch):
    def linear(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)

    operands = torch.randn(ROWS, 700), torch.randn(COLUMNS, 700), torch.randn(COLUMNS)
    compiled(linear, "backend")(*operands)
    monkeypatch.setattr(onednn, "IS_FASTER", False)
    torch.compiler.reset()
    region_for.cache_clear()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    assert_same(compiled(linear, "backend")(*operands), linear(*operands), **EXACT)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1 and len(calls) == 1
