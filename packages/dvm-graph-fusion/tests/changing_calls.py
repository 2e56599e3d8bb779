"""Seeded programs whose numbers, shapes and shared memory change from call to call.

``python changing_calls.py ROUTE SEEDS CALL_SEED`` prints its counts, or fails.
"""

import json
import random
import sys

import torch
import torch.nn.functional as F
from support import compiled
from torch._dynamo.utils import counters

import dvm_graph_fusion as dvm

# Each gives a new value, from the last one, the two tensor arguments, a float and an int.
STEPS = [
    lambda y, a, b, rate, count: y * rate + b,
    lambda y, a, b, rate, count: y - b * (1 - rate) / 2,
    lambda y, a, b, rate, count: torch.where(y > rate, y, rate),
    lambda y, a, b, rate, count: y.add(b, alpha=rate),
    lambda y, a, b, rate, count: y.clamp(max=rate * 4),
    lambda y, a, b, rate, count: F.leaky_relu(y, rate),
    lambda y, a, b, rate, count: y + count,
    lambda y, a, b, rate, count: y / (count + y.shape[0]),
    lambda y, a, b, rate, count: y * 2 if count % 2 else y * rate,
    lambda y, a, b, rate, count: y - y.mean(0) + a.amax(1, keepdim=True),
    lambda y, a, b, rate, count: y.cumsum(1) + a,
]
WRITING_STEPS = [
    lambda y, a, b, rate, count: y + a.mul_(rate),
    lambda y, a, b, rate, count: a.copy_(y - b) + b,
    lambda y, a, b, rate, count: y + a[0].add_(1) * b,
    lambda y, a, b, rate, count: y + b.sub_(rate) * a,
]
LATER_SHARINGS = ["none", "none", "beside", "inside"]
CALLS = 1 + len(LATER_SHARINGS)


def make_program(seed):
    generator = random.Random(seed)
    writes = (1, 2, 0)[seed % 3]
    steps = generator.choices(STEPS, k=4 - writes) + generator.choices(WRITING_STEPS, k=writes)
    generator.shuffle(steps)

    def program(a, b, rate, count):
        y = a + b
        for step in steps:
            y = step(y, a, b, rate, count)
        return y

    # Dynamo keeps its graphs, and its limit on them, with the code object.
    program.__code__ = program.__code__.replace(co_name=f"program_{seed}")
    return program


def make_call(generator, sharing):
    """A block of memory, and a function that takes the arguments from it or from a copy."""
    rows, columns = generator.choice([(6, 40), (6, 40), (70, 70), (9, 33)])
    rate, count = generator.choice([0.5, 0.3, 0.1, 0.7]), generator.randrange(2, 6)
    row = generator.randrange(rows) if sharing == "inside" else rows

    def arguments(memory):
        b = memory[row].clone() if sharing == "none" else memory[row]
        return memory[:rows], b, rate, count

    return torch.randn(rows + 1, columns), arguments


def run(route, seeds, call_seed, device="cpu"):
    counters["aot_autograd"].clear()
    for seed in range(seeds):
        program, generator = make_program(seed), random.Random(f"{seed} {call_seed}")
        is_dynamic = bool(seed % 2)
        fused = compiled(program, route, dynamic=is_dynamic or None)
        sharings = ["none", *generator.sample(LATER_SHARINGS, len(LATER_SHARINGS))]
        for number, sharing in enumerate(sharings):
            # A static graph is cached for its very numbers, so every process starts it alike.
            starts_alike = number == 0 and not is_dynamic
            chooser = random.Random(seed) if starts_alike else generator
            memory, arguments = make_call(chooser, sharing)
            outcomes = []
            for function in (fused, program):
                own = memory.to(device, copy=True)
                args = arguments(own)
                outcomes.append((function(*args), args[:2], own))
            where = f"program {seed}, call {number}"
            # Sums of up to 70 terms are taken in another order.
            torch.testing.assert_close(
                *outcomes, rtol=1e-4, atol=1e-3, msg=lambda text, where=where: f"{where}: {text}"
            )
    report = dvm.report()
    return {
        "calls": seeds * CALLS,
        "eager": sum(entry.count for entry in report.declined if "ran eagerly" in entry.detail),
        "regions": len(report.regions),
        "cache hits": counters["aot_autograd"]["autograd_cache_hit"],
    }


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])))
