"""A large 16-bit product on a GPU gets rows of whole vectors."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, Fused, assert_same, compiled, fused_ops, sample

from dvm_graph_fusion._frontend import alignment
from dvm_graph_fusion._frontend.effects import op_name
from dvm_graph_fusion._targets import TARGETS


@pytest.fixture
def any_size(monkeypatch):
    """The CPU stands in for a GPU. In float32, only the order of the sums can differ."""
    monkeypatch.setattr(alignment, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(alignment, "COST_OF_A_COPY", 0)
    for device in ("cpu", "cuda"):
        monkeypatch.setattr(TARGETS[device], "tensor_core_dtypes", (torch.float32,))


def whole_numbers(shape, device, transposed=False):
    """Their sums are exact in any order."""
    matrix = sample(shape[::-1] if transposed else shape, torch.int8, device).float()
    return matrix.t() if transposed else matrix


def is_padded(fused):
    ops = [op for region in fused.regions for op in region.ops]
    return "aten.constant_pad_nd.default" in [*ops, *map(op_name, fused.module.graph.nodes)]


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
    ("sizes", "dtype", "deny", "pads"),
    [
        ((8192, 768, 50_257), torch.bfloat16, (), True),
        ((8192, 768, 50_257), torch.bfloat16, "mm", False),
        ((8192, 768, 50_257), torch.float32, (), False),
        ((8192, 768, 50_304), torch.bfloat16, (), False),
        ((64, 768, 50_257), torch.bfloat16, (), False),
        ((512, 768, 1001), torch.bfloat16, (), False),
    ],
)
def test_only_where_it_pays(monkeypatch, sizes, dtype, deny, pads):
    monkeypatch.setattr(TARGETS["meta"], "tensor_core_dtypes", TARGETS["cuda"].tensor_core_dtypes)
    rows, inner, columns = sizes
    args = [torch.empty(size, inner, dtype=dtype, device="meta") for size in (rows, columns)]
    assert is_padded(Fused(lambda x, weight: F.linear(x, weight), *args, deny=deny)) == pads
