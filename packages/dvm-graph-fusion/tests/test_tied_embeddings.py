"""On the CPU, an embedding's gradient is added into that of a product with the same weights."""

import pytest
import torch
import torch.nn.functional as F
from support import Fused, assert_same, compiled, reasons

from dvm_graph_fusion._frontend import tied_embeddings

aten = torch.ops.aten

ADD_ROWS = str(tied_embeddings.ADD_ROWS)
WORDS, WIDTH = 30, 8
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _small_tables(monkeypatch):
    monkeypatch.setattr(tied_embeddings, "SMALLEST_TABLE", WORDS * WIDTH)


def operands(tokens=20, dtype=torch.float32):
    """The product's two, then a gradient and its indices, of which many repeat."""
    floats = [
        torch.randn(shape, dtype=dtype) for shape in ((WORDS, 5), (5, WIDTH), (tokens, WIDTH))
    ]
    return *floats, torch.randint(7, (tokens,))


def table_of(grad, indices, padding=-1, by_frequency=False):
    return aten.embedding_dense_backward(grad, indices, WORDS, padding, by_frequency)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 20])
@pytest.mark.parametrize(("padding", "by_frequency"), [(-1, False), (3, False), (0, True)])
def test_it_has_eagers_bits(dtype, tokens, padding, by_frequency):
    def twice(a, b, grad, indices):
        once = table_of(grad, indices, padding, by_frequency) + a @ b
        return once + table_of(grad, indices.int() + 1)

    args = operands(tokens, dtype)
    fused = Fused(twice, *args)
    assert_same(fused(*args), twice(*args), **EXACT)
    assert [op for op, _ in fused.declined].count(ADD_ROWS) == 2


def keeps_the_product(a, b, grad, indices):
    product = a @ b
    return product + table_of(grad, indices), product


def keeps_the_table(a, b, grad, indices):
    table = table_of(grad, indices)
    return a @ b + table, table


def scales(a, b, grad, indices):
    return torch.add(a @ b, table_of(grad, indices), alpha=2)


def broadcasts(a, b, grad, indices):
    return a[:1] @ b + table_of(grad, indices)


def has_other_strides(a, b, grad, indices):
    return table_of(grad, indices) + (b.t() @ a.t()).t()


def writes_between(a, b, grad, indices):
    grad = grad.cumsum(0)
    table = table_of(grad, indices)
    grad.zero_()
    return a @ b + table


@pytest.mark.parametrize(
    "function",
    [keeps_the_product, keeps_the_table, scales, broadcasts, has_other_strides, writes_between],
)
def test_other_sums_are_left_alone(function):
    args = operands()
    fused = Fused(function, *args, functional=False)
    assert_same(fused(*args), function(*args))
    assert "aten.embedding_dense_backward.default" in fused.left


def test_deny_keeps_the_table():
    fused = Fused(lambda a, b, *rest: a @ b + table_of(*rest), *operands(), deny="add")
    assert "aten.embedding_dense_backward.default" in fused.left


@pytest.mark.parametrize("route", ["fuse", "backend"])
def test_a_language_models_step(route):
    def loss(ids, weight):
        logits = F.linear(F.embedding(ids, weight, padding_idx=2).tanh(), weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    weight, ours = torch.randn(WORDS, WIDTH, requires_grad=True), compiled(loss, route)
    for length in (9, 9, 11):
        ids = torch.randint(7, (2, length))
        gradients = [torch.autograd.grad(f(ids, weight), weight) for f in (ours, loss)]
        assert_same(*gradients)
    assert ADD_ROWS in reasons()
