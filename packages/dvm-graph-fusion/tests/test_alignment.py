"""A large 16-bit product on a GPU gets rows of whole vectors."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, Fused, assert_same, compiled, fused_ops, sample

from dvm_graph_fusion._frontend import alignment, staggering
from dvm_graph_fusion._frontend.effects import op_name
from dvm_graph_fusion._targets import TARGETS


@pytest.fixture
def any_size(monkeypatch):
    """The CPU stands in for a GPU. In float32, only the order of the sums can differ."""
    monkeypatch.setattr(alignment, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(alignment, "COST_OF_A_COPY", 0)
    for device in ("cpu", "cuda"):
        monkeypatch.setattr(TARGETS[device], "tensor_core_dtypes", (torch.float32,))


@pytest.fixture
def staggered_at_any_size(any_size, monkeypatch):
    monkeypatch.setattr(staggering, "FEWEST_ROWS", 0)
    monkeypatch.setattr(staggering, "SMALLEST_PART", 0)


def whole_numbers(shape, device, transposed=False):
    """Their sums are exact in any order."""
    matrix = sample(shape[::-1] if transposed else shape, torch.int8, device).float()
    return matrix.t() if transposed else matrix


def is_padded(fused):
    ops = [op for region in fused.regions for op in region.ops]
    return "aten.constant_pad_nd.default" in [*ops, *map(op_name, fused.module.graph.nodes)]


def is_staggered(fused):
    return ("object", staggering.staggered_product) in fused.source.constants


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "transposes", [(a, b) for a in (False, True) for b in (False, True)], ids=str
)
@pytest.mark.parametrize("sizes", [(16, 24, 37), (16, 21, 32), (19, 21, 37)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_values_and_strides(any_size, device, transposes, sizes, has_bias):
    rows, inner, columns = sizes
    left = whole_numbers((rows, inner), device, transposes[0])
    right = whole_numbers((inner, columns), device, transposes[1])
    left[1, -1], right[-1, 2], right[0, -1] = torch.inf, -torch.inf, torch.nan
    args = (whole_numbers((columns,), device), left, right)[not has_bias :]
    product = torch.addmm if has_bias else torch.mm
    fused = Fused(lambda *args: product(*args), *args)
    assert_same(fused(*args), product(*args), atol=0, rtol=0)
    # There the odd size is no row's length.
    assert is_padded(fused) != (sizes == (16, 21, 32) and transposes == (True, False))


def test_a_write_between_two_products_is_seen(any_size):
    def twice(x, weight):
        first = x @ weight
        weight.add_(1)
        return first, x @ weight

    x, weight = whole_numbers((16, 24), "cpu"), whole_numbers((24, 37), "cpu")
    fused = Fused(twice, x, weight.clone(), functional=False)
    assert_same(fused(x, weight.clone()), twice(x, weight), atol=0, rtol=0)
    assert is_padded(fused)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["backend", "fuse"])
def test_training_a_head(any_size, device, route):
    def logits_and_loss(x, weight, labels):
        logits = F.linear(x, weight)
        return logits, F.cross_entropy(logits, labels)

    labels = torch.randint(37, (16,), device=device)
    leaves = [sample(shape, device=device).requires_grad_() for shape in ((16, 24), (37, 24))]
    results = []
    for function in (compiled(logits_and_loss, route), logits_and_loss):
        outputs = function(*leaves, labels)
        results.append([outputs, torch.autograd.grad(outputs[1], leaves)])
    assert_same(*results)
    assert "constant_pad_nd" in fused_ops()


@pytest.mark.parametrize(
    ("sizes", "dtype", "deny", "way"),
    [
        ((8192, 768, 50_257), torch.bfloat16, (), "staggered"),
        ((1024, 768, 50_257), torch.bfloat16, (), "padded"),
        ((8192, 764, 50_257), torch.bfloat16, (), "padded"),
        ((8192, 768, 50_257), torch.bfloat16, "mm", None),
        ((8192, 768, 50_257), torch.float32, (), None),
        ((8192, 768, 50_304), torch.bfloat16, (), None),
        ((64, 768, 50_257), torch.bfloat16, (), None),
        ((512, 768, 1001), torch.bfloat16, (), None),
    ],
)
def test_only_where_it_pays(monkeypatch, sizes, dtype, deny, way):
    monkeypatch.setattr(TARGETS["meta"], "tensor_core_dtypes", TARGETS["cuda"].tensor_core_dtypes)
    rows, inner, columns = sizes
    args = [torch.empty(size, inner, dtype=dtype, device="meta") for size in (rows, columns)]
    fused = Fused(lambda x, weight: F.linear(x, weight), *args, deny=deny)
    assert (is_padded(fused), is_staggered(fused)) == (way == "padded", way == "staggered")
    followed = Fused(lambda x, weight: F.linear(x, weight).softmax(-1), *args, deny=deny)
    assert (is_padded(followed), is_staggered(followed)) == (way is not None, False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("columns", [9, 14, 15, 33, 34, 35, 36, 37, 38, 39])
@pytest.mark.parametrize("rows", [8, 19])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_staggered_product(staggered_at_any_size, device, rows, columns, has_bias):
    x, weight = whole_numbers((rows, 24), device), whole_numbers((columns, 24), device)
    x[1, -1], weight[2, -1], weight[-1, 0] = torch.inf, -torch.inf, torch.nan
    args = (x, weight, whole_numbers((columns,), device))[: 2 + has_bias]
    fused = Fused(lambda *args: F.linear(*args), *args)
    assert_same(fused(*args), F.linear(*args), atol=0, rtol=0)
    assert (is_staggered(fused), is_padded(fused)) == (not has_bias, has_bias)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_staggered_head(staggered_at_any_size, device, route, has_gradients):
    head, x = torch.nn.Linear(24, 37, False, device), sample((2, 9, 24), device=device)
    function, results = compiled(lambda x: head(x.relu()), route), []
    with torch.set_grad_enabled(has_gradients):
        for call in (lambda x: head(x.relu()), function, function):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                logits = call(x)
            loss = logits.square().sum()
            gradients = torch.autograd.grad(loss, [*head.parameters()]) if has_gradients else ()
            results.append([logits, gradients])
    assert_same(results[-1], results[0])
    assert [event.name for event in trace.events()].count("aten::mm") >= 9


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "dtype"), [(50_257, torch.bfloat16), (30_522, torch.float16)])
def test_logits_are_held_once(columns, dtype):
    layer = torch.nn.Linear(768, columns, False, "cuda", dtype).requires_grad_(False)
    x = sample((4096, 768), dtype, "cuda")
    function, expected = compiled(lambda x: layer(x), "fuse"), layer(x)
    function(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logits = function(x)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * logits.nbytes
    assert_same(logits, expected, rtol=1.6e-2, atol=1e-3 * expected.std().item())
