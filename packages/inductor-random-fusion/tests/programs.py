"""Seeded random programs of random ops, over shapes, strides and dtypes."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
NUMBERS = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]

SMALL_SHAPES = [(), (0,), (3, 0), (1,), (7,), (16,), (33,), (2, 3), (5, 37), (4, 24), (2, 6, 3, 5)]
# Around the points where ATen's CUDA kernels take a second step, and a second block.
LARGE_SHAPES = [(300_001,), (602, 1001), (1100, 1028), (8, 33, 96, 96), (4_500_007,), (2304, 2048)]


def _like(x):
    return {"dtype": x.dtype, "device": x.device}


OPS = {
    "rand": (FLOATS, lambda x: torch.rand(x.shape, **_like(x))),
    "randn": (FLOATS, lambda x: torch.randn(x.shape, generator=None, **_like(x))),
    "randint": (NUMBERS, lambda x: torch.randint(100, x.shape, **_like(x))),
    "randint_low": (NUMBERS, lambda x: torch.randint(3, 77, x.shape, generator=None, **_like(x))),
    "randint_bool": ([torch.bool], lambda x: torch.randint(2, x.shape, **_like(x))),
    "randint_2_28": ([torch.int32], lambda x: torch.randint_like(x, -5, 2**28 - 5)),
    "randint_wide": ([torch.int64], lambda x: torch.randint_like(x, -(2**63), 2**62 + 12345)),
    "randint_like": (NUMBERS, lambda x: torch.randint_like(x, 9)),
    "rand_like": (FLOATS, lambda x: torch.rand_like(x)),
    "rand_like_widened": (FLOATS, lambda x: torch.rand_like(x).double()),
    "randn_like": (FLOATS, lambda x: torch.randn_like(x)),
    "randn_like_widened": (FLOATS, lambda x: torch.randn_like(x).double()),
    "randn_like_contiguous": (
        NUMBERS,
        lambda x: torch.randn_like(x, dtype=torch.float32, memory_format=torch.contiguous_format),
    ),
    "uniform_": (FLOATS, lambda x: x.uniform_(-0.3, 1.7)),
    "normal_": (FLOATS, lambda x: x.normal_(0.1, 2.3)),
    "normal": (FLOATS, lambda x: torch.normal(0.7, 0.3, x.shape, **_like(x))),
    "bernoulli_": ([*NUMBERS, torch.bool], lambda x: x.bernoulli_(0.3)),
    "bernoulli_scalar": (FLOATS, lambda x: torch.bernoulli(x, 0.8)),
    "bernoulli": (FLOATS, lambda x: torch.bernoulli(x)),
    "bernoulli_tensor_": (FLOATS, lambda x: torch.empty_like(x).bernoulli_(x)),
    "dropout": (FLOATS, lambda x: F.dropout(x, 0.1)),
    "dropout_heavy": (FLOATS, lambda x: F.dropout(x, 0.7)),
    "dropout_all": (FLOATS, lambda x: F.dropout(x, 1.0)),
    "dropout_": (FLOATS, lambda x: F.dropout(x, 0.5, inplace=True)),
    "native_dropout": (FLOATS, lambda x: torch.native_dropout(x, 0.3, True)[1]),
    "channel_dropout": (FLOATS, lambda x: torch.feature_dropout(torch.atleast_2d(x), 0.75, True)),
}

ATEN_OPS = {
    "complex": (
        [torch.float32],
        lambda x: torch.view_as_real(torch.randn_like(x, dtype=torch.cfloat)),
    ),
    "normal_tensors": (FLOATS, lambda x: torch.normal(x, x)),
    "exponential_": (FLOATS, lambda x: x.exponential_(2.0)),
    "randperm": ([torch.int64], lambda x: torch.randperm(11, **_like(x))),
    "multinomial": ([torch.float32], lambda x: torch.multinomial(x.new_ones(3, 9), 4)),
    "poisson": ([torch.float32], lambda x: torch.poisson(x.contiguous())),
}


@dataclass(frozen=True)
class Draw:
    op: str
    dtype: torch.dtype
    shape: tuple
    order: tuple
    step: int
    offset: int
    used: bool

    def operand(self, device):
        """Numbers in [0, 1], with the dimensions in any order, gaps, and any alignment."""
        count = math.prod(self.shape)
        memory = torch.arange(self.offset + count * self.step, device=device) % 97 / 96
        stored = memory.to(self.dtype)[self.offset :: self.step]
        stored = stored.view([self.shape[dimension] for dimension in self.order])
        return stored.permute([self.order.index(d) for d in range(len(self.order))])


class Program:
    """Programs with consecutive seeds go through all the ops in turn."""

    def __init__(self, seed, ops, shapes, length):
        choose, names = random.Random(seed), list(ops)
        self.ops, self.draws = ops, []
        for place in range(seed * length, (seed + 1) * length):
            op, shape = names[place % len(names)], choose.choice(shapes)
            order = list(range(len(shape)))
            if choose.random() < 0.5:
                choose.shuffle(order)
            step, offset = choose.choice([1, 1, 1, 2]), choose.choice([0, 0, 0, 1, 2, 4, 8])
            dtype, used = choose.choice(ops[op][0]), choose.random() < 0.9
            self.draws.append(Draw(op, dtype, shape, tuple(order), step, offset, used))
        choose.shuffle(self.draws)

    def operands(self, device):
        return [draw.operand(device) for draw in self.draws]

    def function(self):
        steps = [(self.ops[draw.op][1], draw.used) for draw in self.draws]

        def run(operands):
            results = []
            for (op, used), operand in zip(steps, operands, strict=True):
                result = op(operand)
                if used:
                    results.append(result)
            return results

        return run

    def used(self):
        return [draw for draw in self.draws if draw.used]
