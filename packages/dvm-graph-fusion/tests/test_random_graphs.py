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
    return x if x.dtype == torch.bool else x.clamp(-5 if x.dtype.is_signed else 0, 5)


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


def assign(x, y, n):
    """To a slice, to rows that an index names, or under a mask."""
    x, value = x.clone(), aligned(x, y).amax().to(x.dtype)
    if n % 3 == 0:
        x[..., n % x.shape[-1] :: 1 + n % 2] = value
    elif n % 3 == 1:
        x[torch.arange(n % x.shape[0], x.shape[0], 2, device=x.device)] = value
    else:
        x[x > 0] = n % 2
    return x


def places(y, length):
    """Up to six indices, made from y's values."""
    return y.flatten()[:6].long().remainder(length)


def by_two_indices(x, y, n):
    x = x if x.dim() > 1 else x[None]
    return x[..., places(y, x.shape[-2]), places(y, x.shape[-1]).flip(0) - n % 2]


def pooled(x, y, n):
    """Means are of four elements, so they are whole."""
    image = x.float().reshape(1, -1, x.shape[-1]) * 4
    pool = F.max_pool2d if n % 2 else F.avg_pool2d
    return folded(pool(image, 2, 1 + n % 3, 1))


def padded(x, y, n):
    rows = x.float().reshape(-1, x.shape[-1])
    if n % 2 and x.shape[-1] > 2:
        return F.pad(rows, (2, n % 3), "reflect")
    return F.pad(rows, (n % 3, 2), "replicate")


def resized(x, y, n):
    rows = x.float().reshape(1, -1, x.shape[-1])
    if n % 3 == 0:
        return folded(F.interpolate(rows * 4, scale_factor=2, mode="linear"))
    return F.interpolate(rows, size=5) if n % 3 == 1 else F.interpolate(rows, scale_factor=2)


def shifted(x, y, n):
    x = x if x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32) else x.long()
    return folded(x << n if n % 2 else x >> n % 3)


def cast(x, y, n):
    dtype = CASTS[n % len(CASTS)]
    # A negative float has no defined value as a uint8.
    return (x.abs() if dtype == torch.uint8 and x.is_floating_point() else x).to(dtype)


CASTS = [
    *(torch.float32, torch.bfloat16, torch.half, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
STEPS = {
    "add": lambda x, y, n: folded(number(x) + aligned(x, y)),
    "mul": lambda x, y, n: folded(x * aligned(x, y)),
    "maximum": lambda x, y, n: torch.maximum(x, aligned(x, y)),
    "where": lambda x, y, n: torch.where(aligned(x, y) > 0, x, n % 3),
    "compare": lambda x, y, n: x <= aligned(x, y),
    "cast": cast,
    "shift": shifted,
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
    "cat": lambda x, y, n: torch.cat([x, folded(-number(x)), x][: 2 + n % 2], n % x.dim()),
    "pad": lambda x, y, n: F.pad(x, (n % 2, 1)),
    "cut": lambda x, y, n: F.pad(x, (-1, 2)) if x.shape[-1] > 1 else x,
    "pad with edges": padded,
    "flip": lambda x, y, n: x.flip(n % x.dim()),
    "roll": lambda x, y, n: x.roll(n % 3 - 1, n % x.dim()),
    "repeat": lambda x, y, n: x.repeat(*[1 + (d == n % x.dim()) for d in range(x.dim())]),
    "triangle": lambda x, y, n: (torch.tril if n % 2 else torch.triu)(x[None], n % 3 - 1)[0],
    "arange": lambda x, y, n: folded(x + torch.arange(-2, x.shape[-1] - 2, device=x.device)),
    "chunk": lambda x, y, n: x.unsafe_chunk(2, n % x.dim())[-1],
    "long stack": lambda x, y, n: torch.stack([x.flatten()[:8], folded(x * x).flatten()[:8]] * 9),
    "pool": pooled,
    "resize": resized,
    "index_select": lambda x, y, n: x.index_select(d := n % x.dim(), places(y, x.shape[d])),
    "gather": lambda x, y, n: x.gather(-1, x.long().remainder(x.shape[-1])),
    "two indices": by_two_indices,
    "assign": assign,
    "product": lambda x, y, n: folded(
        (flat := x.float().reshape(x.shape[0], -1)[:, :64]) @ flat.t()
    ),
    "unfusable": lambda x, y, n: folded(x.long().cumsum(0)),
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
    st.sampled_from(
        [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool]
    ),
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
