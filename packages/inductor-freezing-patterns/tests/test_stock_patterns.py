"""Inductor's own patterns run where they are right, and only there."""

import pytest
import torch
from helpers import applied, declined, with_stock_patterns
from torch._dynamo.utils import counters

import inductor_freezing_patterns as ifp

pytestmark = pytest.mark.slow

STOCK = "Inductor's attention pattern"


def attention(q, k, v, mask=None, dim=-1, swapped=(-2, -1), scale=3.0):
    scores = (q @ k.transpose(*swapped)).div(scale)
    return (scores if mask is None else scores + mask).softmax(dim) @ v


def fusions(function, *args, backend=with_stock_patterns, tolerance=1e-4, **compile_options):
    torch.compiler.reset()
    counters.clear()
    with ifp.enable(), torch.no_grad():
        got = torch.compile(function, backend=backend, **compile_options)(*args)
        want = function(*args)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)
    return counters["inductor"]["fuse_attention"]


@pytest.fixture
def qkv():
    return torch.randn(3, 4, 4, 4, 4).unbind()


@pytest.mark.parametrize(
    ("change", "count"),
    [({}, 1), ({"dim": 3}, 1), ({"dim": 1}, 0), ({"swapped": (1, 3)}, 0), ({"scale": 0.0}, 0)],
    ids=str,
)
def test_dims_permutations_and_scales(qkv, change, count):
    assert fusions(lambda *args: attention(*args, **change), *qkv) == count
    assert applied(STOCK) == count


def test_dynamic_sizes_are_fused_where_stock_fuses_them():
    args = [torch.randn(2, 3, 5, 8) for _ in range(3)]
    counters.clear()
    torch.compile(attention_by_three, backend=with_stock_patterns, dynamic=True)(*args)
    by_stock = counters["inductor"]["fuse_attention"]
    assert fusions(attention_by_three, *args, dynamic=True) == by_stock


def attention_by_three(q, k, v):
    return (q @ k.transpose(-2, -1)).div(3).softmax(-1) @ v


def test_a_row_whose_keys_are_all_hidden_is_nan_as_in_eager(device):
    dtype, tolerance = (torch.float16, 4e-3) if device == "cuda" else (torch.float32, 1e-4)
    q, k, v = torch.randn(3, 2, 4, 16, 16, dtype=dtype).unbind()
    mask = torch.zeros(16, 16, dtype=dtype)
    mask[2] = mask[:, 5] = -torch.inf

    def function(q, k, v, mask):
        return attention(q, k, v, mask, scale=4.0)

    assert fusions(function, q, k, v, mask, backend="inductor", tolerance=tolerance) == 1


def test_a_masked_pattern_keeps_its_scale(qkv):
    """On torch 2.11 it divides by the root of the width, whatever the code divides by."""
    fusions(attention, *qkv, torch.randn(4, 4))
    assert applied(STOCK) or "constant" in declined(STOCK)


def test_a_fill_value_is_not_taken_for_minus_infinity(qkv):
    def function(q, k, v, mask):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        scores = (q @ k.transpose(-2, -1)).div(2.0)
        hidden = (mask == 0).view(4, 1, 1, 4).expand_as(scores)
        return scores.masked_fill(hidden, torch.full((), -1.0)).softmax(-1) @ v

    assert not fusions(function, *qkv, torch.ones(4, 4).tril())
    assert "constant" in declined(STOCK)


def test_a_wrong_graph_that_stock_has_cached_is_not_served(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    args = torch.randn(3, 2, 3, 5, 8).unbind()

    def function(q, k, v):
        return attention(q, k, v, dim=1)

    with torch.no_grad():
        torch.compile(function)(*args)
    assert not fusions(function, *args, backend="inductor")


def test_the_cumsum_of_a_constant(device):
    def function(x):
        def cumsum(shape, fill, dtype, wanted=None):
            return torch.full(shape, fill, dtype=dtype, device=x.device).cumsum(-1, dtype=wanted)

        return (
            cumsum((3, 4), True, torch.bool, torch.bfloat16) * x.sum().long(),
            cumsum((3, 5), 100, torch.int8, torch.int8),
            cumsum((3, 6), 2.5, torch.float32, torch.int64),
            cumsum((3, 7), 1, torch.int64) * x.sum(),
        )

    fusions(function, torch.ones(2), backend="inductor", tolerance=0)
    (entry,) = ifp.report().declined
    assert (entry.subject, entry.count) == ("Inductor's cumsum pattern", 3)
