"""Times BERT-base under ``backend="dvm"`` with the attention rewrites, beside its peers."""

import contextlib
import functools

import torch
import transformers
from timing import hardware, interleaved, seconds

import inductor_freezing_patterns

DEVICE, DTYPE, BATCH, REPEATS, ROUNDS = (
    ("cuda", torch.bfloat16, 32, 10, 21)
    if torch.cuda.is_available()
    else ("cpu", torch.float32, 1, 1, 5)
)
# Dynamo keeps graphs by code object, so each contender has a function of its own.
CONTENDERS = {
    "Inductor": (lambda model, x: model(x), "inductor", contextlib.nullcontext),
    "dvm": (lambda model, x: model(x), "dvm", contextlib.nullcontext),
    "dvm with the rewrites": (lambda model, x: model(x), "dvm", inductor_freezing_patterns.enable),
}


def checked_runs():
    model = transformers.BertModel(transformers.BertConfig()).eval().to(DEVICE, DTYPE)
    tokens = torch.randint(30_000, (BATCH, 512), device=DEVICE)
    truth = model.double()(tokens)[0]
    runs = {"eager": functools.partial(model.to(DTYPE), tokens)}
    limit = 2 * (runs["eager"]()[0] - truth).norm()
    for name, (step, backend, switch) in CONTENDERS.items():
        runs[name] = functools.partial(torch.compile(step, backend=backend), model, tokens)
        with switch():
            assert (runs[name]()[0] - truth).norm() <= limit, f"{name} has over twice eager's error"
    return runs


@torch.no_grad()
def main():
    runs = checked_runs()
    # The first rounds make dvm's CUDA kernels hot, and the median leaves them out.
    timers = {name: functools.partial(seconds, run, DEVICE, REPEATS) for name, run in runs.items()}
    times = interleaved(timers, ROUNDS)
    print(f"{hardware(DEVICE)}, transformers {transformers.__version__}")
    for name, time in times.items():
        print(f"{name:22} {time * 1e3:7.1f} ms  {times['eager'] / time:.2f} of eager's speed")


if __name__ == "__main__":
    main()
