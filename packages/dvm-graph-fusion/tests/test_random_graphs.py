"""Random graphs: eager, the reference interpreter and the machines must agree."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import DEVICES, Fused

from dvm_graph_fusion._ir.reference import interpret

# Inputs are small whole numbers and results are folded back into a small range. So every step is
# exact in every dtype, and the comparison needs no tolerance.


def folded(x):
    return x if x.dtype == torch.bool else x.clamp(-5, 5)


def number(x):
    return x.int() if x.dtype == torch.bool else x


def aligned(x, y):
    """Something made from y that broadcasts with x."""
    for candidate in (y, y.mT if y.dim() > 1 else y):
        pairs = zip(x.shape[::-1], candidate.shape[::-1], strict=False)
        if all(a == b or 1 in (a, b) for a, b in pairs):
            return candidate
    return y.amax()


def write(x, y, n):
    x = number(x) + 0
    target = x[n % x.shape[0]] if n % 2 else x
    before = x * 2
    target.add_(1)
    return folded(before - x)


STEPS = {
    "add": lambda x, y, n: folded(number(x) + aligned(x, y)),
    "mul": lambda x, y, n: folded(x * aligned(x, y)),
    "maximum": lambda x, y, n: torch.maximum(x, aligned(x, y)),
    "where": lambda x, y, n: torch.where(aligned(x, y) > 0, x, n % 3),
    "compare": lambda x, y, n: x <= aligned(x, y),
    "cast": lambda x, y, n: x.to(
        [torch.float32, torch.bfloat16, torch.half, torch.int32, torch.int64][n % 5]
    ),
    "size": lambda x, y, n: folded(x + x.shape[n % x.dim()] % 3),
    "sum": lambda x, y, n: folded(x.sum(n % x.dim(), keepdim=True)),
    "sum of two": lambda x, y, n: folded(x[None].sum((0, 1 + n % x.dim()))[None]),
    "centre": lambda x, y, n: folded(number(x) - number(x).amax(n % x.dim(), keepdim=True)),
    "amin": lambda x, y, n: x.amin().view(1),
    "transpose": lambda x, y, n: x.transpose(n % x.dim(), -1),
    "flatten": lambda x, y, n: x.flatten(n % x.dim()),
    "reshape": lambda x, y, n: x.reshape(x.shape[::-1]),
    "slice": lambda x, y, n: x[..., min(n % 3, x.shape[-1] - 1) :: 1 + n % 2],
    "select": lambda x, y, n: x[None].select(-1, -1),
    "expand": lambda x, y, n: x.unsqueeze(-1).expand(*x.shape, 2) if x.dim() < 4 else x,
    "contiguous": lambda x, y, n: x.contiguous(),
    "cat": lambda x, y, n: torch.cat([x, -number(x), x][: 2 + n % 2], n % x.dim()),
    "pad": lambda x, y, n: F.pad(x, (n % 2, 1)),
    "product": lambda x, y, n: folded(
        (flat := x.float().reshape(x.shape[0], -1)[:, :64]) @ flat.t()
    ),
    "unfusable": lambda x, y, n: x.flip(0),
    "write": write,
}

steps = st.lists(
    st.tuples(
        st.sampled_from(list(STEPS)), st.integers(0, 3), st.integers(0, 9), st.integers(0, 9)
    ),
    min_size=3,
    max_size=14,
)
sizes = st.lists(st.sampled_from([2, 3, 4, 6, 17, 32]), min_size=3, max_size=3)
dtypes = st.lists(
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    min_size=3,
    max_size=3,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "variant",
    ["static", *(pytest.param(v, marks=pytest.mark.slow) for v in ("dynamic", "stacked"))],
)
def test_random_graph(device, variant, request, monkeypatch):
    dynamic = variant == "dynamic"
    calls = request.getfixturevalue("stacking") if variant == "stacked" else 1
    examples = (10 if dynamic else 100) * (15 if request.config.getoption("--all-samples") else 1)

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(steps, sizes, dtypes, st.booleans())
    def check_graph(steps, sizes, dtypes, overwrites_input):
        def function(*inputs):
            values = list(inputs)
            for name, first, second, n in steps:
                x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
                values.append(STEPS[name](x, y, n) if x.numel() < 50_000 else x[:1])
            outputs = [value * 1 for value in values[3::3]] + [values[-1] * 1]
            if overwrites_input:
                inputs[0].copy_(torch.maximum(inputs[0], inputs[1].to(inputs[0].dtype)))
            return outputs

        def inputs():
            torch.manual_seed(0)
            shapes = (sizes, sizes[1:], sizes[::-1])
            made = [
                torch.randint(-3, 4, s).to(device, d) for s, d in zip(shapes, dtypes, strict=True)
            ]
            return [made[0], made[1], made[2].permute(2, 1, 0)]

        def outcome(run):
            args = inputs()
            return run(*args), args

        expected = outcome(function)
        fused = Fused(function, *inputs(), dynamic=dynamic, functional=False)
        for _ in range(calls):
            torch.testing.assert_close(outcome(fused), expected, rtol=0, atol=0)
        assert fused.regions
        for region in fused.regions:
            monkeypatch.setitem(vars(region), "_run", lambda *a, p=region._program: interpret(p, a))
        fused._run = fused.source.load()
        torch.testing.assert_close(outcome(fused), expected, rtol=0, atol=0)
        monkeypatch.undo()

    check_graph()
