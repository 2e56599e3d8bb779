"""Times the check for changed weights beside the step of small frozen models, on the CPU."""

import cases
import torch
from timing import seconds
from torch import nn

import inductor_freezing_patterns
from inductor_freezing_patterns._weights.watch import WATCHES


def mlp(batch):
    layers = [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), {"input": torch.randn(batch, 256)}


MODELS = {
    "3-layer MLP, 1 x 256": lambda: mlp(1),
    "3-layer MLP, 32 x 256": lambda: mlp(32),
    "2-layer Llama, width 64, 8 tokens": lambda: cases.llama(2, 64, 128, 4, 2)(1, 8),
}


def microseconds(function, number):
    return min(seconds(function, "cpu", number) for _ in range(7)) * 1e6


@torch.no_grad()
def measure(name, model, inputs):
    earlier = set(WATCHES)
    compiled = torch.compile(model.eval())
    compiled(**inputs)
    (check,) = set(WATCHES) - earlier
    step_time = microseconds(lambda: compiled(**inputs), 300)
    check_time = microseconds(lambda: check(None), 10_000)
    print(f"{name}: {check_time:.2f} of {step_time:.0f} us, {check_time / step_time:.1%}")


if __name__ == "__main__":
    with inductor_freezing_patterns.enable():
        for name, build in MODELS.items():
            measure(name, *build())
