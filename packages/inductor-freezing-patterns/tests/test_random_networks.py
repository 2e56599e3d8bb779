"""Seeded random networks, built from the pieces that the rewrites look for, against eager."""

import random

import pytest
import torch
from helpers import Net, applied, assert_matches, batch_norm, freeze, randomised
from torch import nn

import inductor_freezing_patterns as ifp

WIDTH = 4
EVERYTHING = dict.fromkeys(["merge_convs", "fold_norm", "onednn_linear"], True)


def layer(rng, spatial):
    bias = rng.random() < 0.6
    if not spatial:
        return nn.Linear(WIDTH, WIDTH, bias)
    cls, kernel = rng.choice([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d]), rng.choice([1, 1, 3])
    return cls(WIDTH, WIDTH, kernel, padding=kernel // 2, groups=rng.choice([1, 1, 2]), bias=bias)


def arithmetic(rng, spatial):
    # Every axis has the same size, so a constant along the wrong one still broadcasts.
    shape = rng.choice([(), (WIDTH,), (WIDTH, 1), (WIDTH, 1, 1), (WIDTH, 1, 1)])
    function = rng.choice(
        [
            lambda m, x: x * m.c,
            lambda m, x: x / m.c,
            lambda m, x: torch.add(m.c, x, alpha=0.5),
            lambda m, x: torch.sub(x, m.c, alpha=2),
            lambda m, x: 0.25 - x,
        ]
    )
    return Net(function, c=torch.rand(shape) + 0.5)


def norm(rng, spatial):
    if spatial:
        return batch_norm(WIDTH)
    return randomised(rng.choice([nn.LayerNorm, nn.RMSNorm])(WIDTH, eps=0.1))


def rearrangement(rng, spatial):
    return Net(rng.choice([lambda m, x: x.transpose(1, -1), lambda m, x: x.relu()]))


def branches(rng, spatial):
    join = rng.choice([torch.add, torch.mul, lambda a, b: a.relu() - b.relu()])
    a, b = (nn.Sequential(layer(rng, spatial), *blocks(rng, spatial, 1, SIMPLE)) for _ in "ab")
    return Net(lambda m, x: join(m.a(x), m.b(x)), a=a, b=b)


SIMPLE = [layer, arithmetic, arithmetic, norm, rearrangement]


def blocks(rng, spatial, most, kinds):
    return [rng.choice(kinds)(rng, spatial) for _ in range(rng.randint(most // 2, most))]


def network(seed):
    torch.manual_seed(seed)
    rng, spatial = random.Random(seed), seed % 2
    body = nn.ModuleList([layer(rng, spatial), *blocks(rng, spatial, 8, [*SIMPLE, branches])])
    tapped = rng.randrange(len(body))

    def forward(m, x):
        for index, block in enumerate(m.body):
            x = block(x)
            if index == tapped:
                tap = x
        return x, tap

    return Net(forward, body=body), torch.randn([WIDTH] * (4 if spatial else 3))


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_passes_match_eager(first_seed, device):
    for seed in range(first_seed, first_seed + 10):
        print("seed", seed)
        freeze(*network(seed), **EVERYTHING)
    assert all(map(applied, ["fold_conv", "fold_linear", "merge_linears"]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 106))
def test_compiled_networks_match_eager_before_and_after_a_write(seed, device):
    net, x = network(seed)
    with ifp.enable(**EVERYTHING), torch.no_grad():
        compiled = torch.compile(net, dynamic=seed % 3 == 0, fullgraph=True)
        assert_matches(compiled(x), net(x))
        for parameter in net.parameters():
            parameter.mul_(1.1)
        assert_matches(compiled(x), net(x))
    assert applied("freezing") == applied("weight refresh") == 1
