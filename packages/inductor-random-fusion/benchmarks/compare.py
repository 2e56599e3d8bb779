"""Times both streams beside eager, stock Inductor, and stock with fallback_random.

python benchmarks/compare.py cuda
python benchmarks/compare.py cpu --case dropout
"""

import argparse
import ctypes
import functools
import types
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from timing import gpu_seconds, hardware, interleaved, seconds

import inductor_random_fusion as fusion
from inductor_random_fusion._shared.reporting import format_table

Step = Callable[[], torch.Tensor]
Prepare = Callable[[Callable], Callable]

PEERS = ("eager", "stock", "fallback_random")
STREAMS = {"eager stream": "eager", "portable stream": "portable"}
WIDTH = 1024


def elementwise(fn: Callable) -> Callable[[str], Callable[[Prepare], Step]]:
    def set_up(device: str) -> Callable[[Prepare], Step]:
        count, dtype = (2**26, torch.bfloat16) if device == "cuda" else (2**22, torch.float32)
        x, y = (torch.randn(count // WIDTH, WIDTH, device=device, dtype=dtype) for _ in range(2))
        weight, bias = y[0].clone(), y[1].clone()

        def make_step(prepare: Prepare) -> Step:
            prepared = prepare(fn)
            return lambda: prepared(x, y, weight, bias)

        return make_step

    return set_up


def training(device: str) -> Callable[[Prepare], Step]:
    """Forward and backward of four GPT-2 layers, with all of its dropouts at 0.1."""
    import transformers

    config = transformers.GPT2Config(n_layer=4, use_cache=False)
    dtype, shape = (torch.bfloat16, (64, 1024)) if device == "cuda" else (torch.float32, (2, 128))
    with torch.device(device):
        model = transformers.GPT2Model(config).to(dtype).train()
        tokens, gradient = (
            torch.randint(config.vocab_size, shape),
            torch.randn(*shape, 768, dtype=dtype),
        )

    def make_step(prepare: Prepare) -> Step:
        forward = prepare(lambda: model(tokens).last_hidden_state)

        def step() -> torch.Tensor:
            hidden = forward()
            hidden.backward(gradient)
            model.zero_grad()
            return hidden.detach()

        return step

    return make_step


CASES = {
    "rand": elementwise(lambda x, *_: torch.rand_like(x)),
    "randn": elementwise(lambda x, *_: torch.randn_like(x)),
    "dropout": elementwise(lambda x, *_: F.dropout(x, 0.1)),
    "dropout_add_norm": elementwise(
        lambda x, y, weight, bias: F.layer_norm(F.dropout(x, 0.1) + y, (WIDTH,), weight, bias)
    ),
    "add_noise": elementwise(lambda x, *_: 0.9 * x + 0.4 * torch.randn_like(x)),
    "training": training,
}


def build(variant: str, make_step: Callable[[Prepare], Step]) -> Step:
    def prepare(fn: Callable) -> Callable:
        if variant == "eager":
            return fn
        # Dynamo keeps compiled code on the code object, so each variant gets its own.
        own = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
        options = {"fallback_random": variant == "fallback_random"}
        return torch.compile(own, options=options, dynamic=False)

    with fusion.enable(stream=STREAMS[variant]) if variant in STREAMS else nullcontext():
        step = make_step(prepare)
        step()
    return step


def check(steps: dict[str, Step], case: str) -> None:
    def seeded(variant: str) -> torch.Tensor:
        torch.manual_seed(0)
        return steps[variant]().float()

    eager, ours, portable = map(seeded, ("eager", *STREAMS))
    if case in ("rand", "randn", "dropout"):
        assert torch.equal(ours, eager), f"{case}: the eager stream differs from eager"
    else:  # The arithmetic around the draws rounds differently when it is fused.
        assert (ours - eager).norm() < 0.03 * eager.norm(), f"{case}: far from eager"
    assert not torch.equal(portable, eager), f"{case}: the portable stream was not used"
    for statistic in (torch.mean, torch.std):
        assert abs(statistic(portable) - statistic(eager)) < 0.02 * eager.std(), case


def wall_seconds(step: Step, calls: int, device: str) -> float:
    step()
    return seconds(step, device, calls)


def peak_mebibytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def keep_freed_memory() -> None:
    """Or glibc returns large results to the system at random, and page faults swamp the times."""
    trim_threshold, mmap_threshold = -1, -3
    for option, size in ((trim_threshold, 2**30), (mmap_threshold, 2**25)):
        ctypes.CDLL(None).mallopt(option, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--case", choices=CASES, action="append", help="default: all of them")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device, variants = arguments.device, (*PEERS, *STREAMS)
    keep_freed_memory()
    rows = []
    for case in arguments.case or CASES:
        make_step = CASES[case](device)
        steps = {variant: build(variant, make_step) for variant in variants}
        check(steps, case)
        brief = device == "cuda" and case != "training"
        clocks = {"wall": functools.partial(wall_seconds, calls=200 if brief else 3, device=device)}
        if brief:
            clocks["GPU"] = functools.partial(gpu_seconds, repeats=20)
        for name, clock in clocks.items():
            timers = {variant: functools.partial(clock, step) for variant, step in steps.items()}
            times = interleaved(timers, arguments.rounds)
            best = min(times[peer] for peer in PEERS)
            ratios = [f"{times['stock'] / times[s]:.2f} / {best / times[s]:.2f}" for s in STREAMS]
            rows.append(
                [f"{case}, {name} us", *(f"{times[v] * 1e6:.0f}" for v in variants), *ratios]
            )
        if device == "cuda" and case == "training":
            peaks = (f"{peak_mebibytes(steps[variant]):.1f}" for variant in variants)
            rows.append([f"{case}, peak MiB", *peaks, "", ""])
    print(hardware(device))
    print(format_table(["", *variants, *(f"{s} x stock / best" for s in STREAMS.values())], rows))


if __name__ == "__main__":
    main()
