"""What ``fuse`` costs where it cannot gain: on batches whose shapes never repeat."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from fusing import load, padding_mask, replays
from harness import Row, check, started
from timing import seconds

import dvm_graph_fusion as dvm

CASES = ("BERT shapes",)
STEPS = 200


class Bench:
    def __init__(self, case: str, device: str) -> None:
        self.case, self.device = case, device
        model, eager, ids = load(case.split()[0], "inference", device)
        self.models = {"eager": eager, "fuse": model}
        self.outputs: dict[str, list[torch.Tensor]] = {"eager": [], "fuse": []}
        shapes = itertools.product(range(1, ids.shape[0] + 1), range(8, ids.shape[1] + 1))
        chosen = random.Random(0).sample(list(shapes), STEPS)
        pieces = [ids[:rows, :length].clone() for rows, length in chosen]
        self.batches = [{"input_ids": x, "attention_mask": padding_mask(x)} for x in pieces]

    def step(self, way: str, batch: dict[str, Any]) -> None:
        self.outputs[way].append(self.models[way](**batch).logits)

    @torch.no_grad()
    def measure(self) -> Row:
        for batch in self.batches:  # The libraries plan once for each shape, for both sides.
            self.models["eager"](**batch)
        totals = {"eager": 0.0, "fuse": seconds(lambda: dvm.fuse(self.models["fuse"]), self.device)}
        for number, batch in enumerate(self.batches):
            for way in sorted(totals, reverse=number % 2 == 1):  # Each goes first in turn.
                totals[way] += seconds(functools.partial(self.step, way, batch), self.device)
        return {
            "model": self.case,
            "steps": STEPS,
            **{f"{way} s": total for way, total in totals.items()},
            "time over eager's": totals["fuse"] / totals["eager"],
            **replays(self.case),
            "error": check(self.case, self.outputs["fuse"], self.outputs["eager"], self.device),
        }


def run(device: str, cases: Sequence[str], jobs: int, cache: Path) -> Iterator[Row]:
    for case in cases:
        with started(cache, "fuse_shapes", [(case,)], device) as workers:
            yield workers[(case,)].call("measure")
