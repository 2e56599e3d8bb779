"""Seeded attention programs against eager: fused calls for our rewrites, spelt out for stock's."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import applied, declined, with_stock_patterns

import inductor_freezing_patterns as ifp

pytestmark = pytest.mark.slow

STOCK = "Inductor's attention pattern"
GRAD_MODES = (torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode)
INDEX_TYPES = (torch.int64, torch.int64, torch.int32, torch.int8)


def compare(function, inputs, backend, grad_mode, seed, dynamic=False):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    outcomes = []
    for candidate in (compiled, function):
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        with ifp.enable(), grad_mode():
            result = candidate(*copies)
        if result.requires_grad:
            result.sin().sum().backward()
        outcomes.append([result, *(x.grad for x in copies)])
    torch.testing.assert_close(
        *outcomes, atol=1e-4, rtol=1e-4, equal_nan=True, msg=lambda text: f"seed {seed}: {text}"
    )


def random_mask(rng):
    """A function of the two lengths. Most are causal or all true, or miss that narrowly."""
    dtype, shift = rng.choice(INDEX_TYPES), rng.choice([0, 0, 0, 1, 50])
    base = rng.choice([0, 0, 3, torch.iinfo(dtype).max - 2])
    extra = rng.choice([None, None, "window", "global", "all", "write"])
    fill = rng.choice([None, None, -torch.inf, torch.finfo(torch.float32).min, -3.0])
    width, is_transposed = rng.choice([2, 40]), rng.random() < 0.3

    def make(n, m):
        row, column = torch.arange(n, dtype=dtype)[:, None], torch.arange(m, dtype=dtype)[None]
        mask = column + base <= row + base + shift
        if is_transposed:
            mask = (column.t() + base <= row.t() + base + shift).t()
        if extra == "window":
            mask = mask & (row - column < width)
        elif extra == "global":
            mask = mask | (column == width)
        elif extra == "all":
            mask = mask | (row >= 0)
        elif extra == "write":
            mask[-1, 1] = False
        mask = mask | (column == 0)
        return mask if fill is None else torch.where(mask, 0.0, fill)

    return make


def fused_program(rng):
    make_mask, repeats = random_mask(rng), rng.choice([1, 2, 2])
    scale = rng.choice([None, None, 0.3, 2.0, 0.0, -0.5])
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    repeat_mode = rng.choice([contextlib.nullcontext] * 3 + [torch.no_grad])
    repeat_kind, writes = rng.choice(["interleave", "expand", "tile"]), rng.random() < 0.25

    def repeated(x):
        if repeats == 1:
            return x
        if repeat_kind == "expand":
            return x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2)
        return x.repeat(1, repeats, 1, 1) if repeat_kind == "tile" else x.repeat_interleave(2, 1)

    def program(q, k, v):
        q, k, v = q.permute(order), k.permute(order) * 1, v.permute(order)
        with repeat_mode():
            keys, values = repeated(k), repeated(v)
        mask = make_mask(q.shape[2], k.shape[2])
        result = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
        return result + k.mul_(2).mean() if writes and repeats > 1 else result

    queries, keys = rng.choice([(5, 5), (4, 4), (3, 6), (6, 3)])
    shapes = [(2, 2 * repeats, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
    return program, [torch.randn(s).permute(order).contiguous().requires_grad_() for s in shapes]


def test_our_rewrites():
    for seed in range(60):
        rng = random.Random(seed)
        program, inputs = fused_program(rng)
        backend, dynamic = rng.choice(["eager", "eager", "aot_eager"]), rng.random() < 0.15
        compare(program, inputs, backend, rng.choice(GRAD_MODES), seed, dynamic)
    assert min(map(applied, ("drop_mask", "causal_mask", "grouped_query"))) >= 3
    assert "analysis failed" not in repr(ifp.report())


def spelt_out_program(rng):
    """All sizes are equal, so that any permutation or dim gives a program that runs."""

    def usually(value, others):
        return value if rng.random() < 0.85 else rng.choice(others)

    permutations = [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2), (1, 2, 0, 3), (0, 2, 3, 1)]
    splits_heads = rng.random() < 0.5
    orders = [usually(permutations[0], permutations) for _ in range(3)]
    swapped, dim = usually((-2, -1), [(1, 2), (1, 3), (0, 3)]), usually(-1, [0, 1, 2, 3])
    scale, is_masked = usually(rng.choice([0.5, 3.0]), [-2.0]), rng.random() < 0.5

    def program(q, k, v, mask):
        if splits_heads:
            q, k, v = q.permute(orders[0]), k.permute(orders[1]), v.permute(orders[2])
        scores = (q @ k.transpose(*swapped)).div(scale)
        return (scores + mask if is_masked else scores).softmax(dim) @ v

    mask = torch.randn(rng.choice([(4, 4), (4, 1, 4, 4), (4, 1, 1, 4)]))
    mask[..., 0] = -torch.inf
    if rng.random() < 0.4:
        mask[1] = -torch.inf
    return program, [*(torch.randn(4, 4, 4, 4, requires_grad=True) for _ in range(3)), mask]


def test_stocks_patterns():
    for seed in range(40):
        rng = random.Random(seed)
        program, inputs = spelt_out_program(rng)
        compare(program, inputs, with_stock_patterns, rng.choice(GRAD_MODES), seed)
    assert applied(STOCK) >= 8
    assert "another softmax dim" in declined(STOCK)
