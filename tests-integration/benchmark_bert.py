"""Times BERT-base under ``backend="dvm"`` with the attention rewrites, beside its peers."""

import contextlib
import functools
import statistics

import torch
import transformers
from torch.utils.benchmark import Timer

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


def seconds(run):
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return timer.timeit(REPEATS).mean


@torch.no_grad()
def main():
    runs = checked_runs()
    # The first rounds make dvm's CUDA kernels hot, and the median leaves them out.
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in runs:
        milliseconds = 1e3 * statistics.median(times[name] for times in rounds)
        speed = statistics.median(times["eager"] / times[name] for times in rounds)
        print(f"{name:22} {milliseconds:7.1f} ms  {speed:.2f} of eager's speed")


if __name__ == "__main__":
    main()
