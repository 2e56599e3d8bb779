"""Times models under eager, stock freezing and this package, or each rewrite on and off.

Each compile of a model has a process and a cache of its own. Timing then alternates between the
variants of a case, one process at a time, and reports medians.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import tempfile

import cases
import timing
import torch
from torch._inductor import config
from torch.utils._pytree import tree_leaves

import inductor_freezing_patterns

STOCK = {"freezing": True, "enable_linear_binary_folding": True, "cpp.enable_concat_linear": True}
DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}
MAX_ERROR = {"cpu": 1e-3, "cuda": 5e-2}


def build(case, device):
    torch.manual_seed(0)
    with torch.device(device):
        if case in cases.REWRITES:
            model, inputs = cases.REWRITES[case](cases.REWRITE_BATCH[device])
        else:
            model, inputs = cases.MODELS[device][case]()
    inputs = {k: v.to(DTYPE[device]) if v.is_floating_point() else v for k, v in inputs.items()}
    return model.to(DTYPE[device]).eval(), inputs


def bytes_held(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    tensors = [t for t in tensors if t.is_cpu and not torch._is_functional_tensor(t)]
    storages = (t.untyped_storage() for t in tensors if not t.is_mkldnn)
    total = end = 0
    # A storage may be a piece of another.
    for start, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total, end = total + max(0, start + size - max(start, end)), max(end, start + size)
    return total + sum(torch.ops.mkldnn._nbytes(t) for t in tensors if t.is_mkldnn)


def compile_variant(case, device, model, inputs, options):
    """``options`` go to ``enable()``; None means stock. Returns the step and its figures."""

    def step():
        return tree_leaves(model(**inputs))[0]

    # Code of its own, so that two variants in one process do not share Dynamo's cache entry.
    step.__code__ = step.__code__.replace(co_name=f"step {options}")
    compiled = torch.compile(step, mode="reduce-overhead" if "graphs" in case else None)
    start = sum(os.times()[:4])
    with config.patch(STOCK) if options is None else inductor_freezing_patterns.enable(**options):
        compiled()
    figures = {"compile": sum(os.times()[:4]) - start, "held": bytes_held(device)}
    for _ in range(3):
        got = compiled().float()
    want = step().float()
    figures["error"] = float((got - want).norm() / want.norm())
    return compiled, figures


def time_step(step, device, seconds):
    count = max(1, int(seconds / timing.seconds(step, device)))  # This call also warms up.
    return timing.seconds(step, device, count) * 1e3


@torch.no_grad()
def serve(pipe, case, device, variants, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config.compile_threads = 1  # so that the compiler's CPU time is counted
    model, inputs = build(case, device)
    steps, figures = {"eager": lambda: model(**inputs)}, {}
    steps["eager"]()
    eager_held = bytes_held(device)
    for name, options in variants.items():
        steps[name], figures[name] = compile_variant(case, device, model, inputs, options)
        figures[name]["eager held"] = eager_held
    pipe.send(figures)
    with contextlib.suppress(EOFError):
        while True:
            name, seconds = pipe.recv()
            pipe.send(time_step(steps[name], device, seconds))


def start(case, args, cache):
    """Start the case's processes, and return the pipe for each variant."""
    if case in cases.REWRITES:
        rewrite = case.partition("/")[0]
        groups = [{"off": {rewrite: False}, "on": {rewrite: True}}]
    else:
        extra = [{f"{name} off": {name: False}} for name in args.off]
        extra += [{f"{name} on": {name: True}} for name in args.on]
        groups = [{"stock": None}, {"ours": {}}, *extra]
    context, pipes = multiprocessing.get_context("spawn"), {}
    for variants in groups:
        ours, theirs = context.Pipe()
        name = "rewrites" if case in cases.REWRITES else f"{case}/{next(iter(variants))}"
        folder = os.path.join(cache, name.replace(" ", "-"))
        arguments = (theirs, case, args.device, variants, folder)
        context.Process(target=serve, args=arguments, daemon=True).start()
        theirs.close()
        pipes.update(dict.fromkeys(variants, ours))
    return pipes


def measure(case, pipes, figures, args):
    baseline, *others = pipes
    timed = pipes if case in cases.REWRITES else {"eager": pipes[baseline], **pipes}
    times = {name: [] for name in timed}
    for index in range(args.rounds):
        # Eager is only for scale, and the order alternates so that neither variant always leads.
        for name in list(timed if index < 3 else pipes)[:: -1 if index % 2 else 1]:
            timed[name].send((name, args.seconds))
            times[name].append(timed[name].recv())
    cells = [f"{name} {statistics.median(values):.3f} ms" for name, values in times.items()]
    for name in others:
        ratios = [a / b for a, b in zip(times[baseline], times[name], strict=True)]
        cells.append(f"{baseline}/{name} {statistics.median(ratios):.3f}")
    if case not in cases.REWRITES:
        cells.append("compile s " + "/".join(f"{f['compile']:.1f}" for f in figures.values()))
        held = [figures[baseline]["eager held"], *(f["held"] for f in figures.values())]
        cells.append("held MiB, eager first " + "/".join(f"{size / 2**20:.0f}" for size in held))
    errors = [f["error"] for f in figures.values()]
    cells.append("error " + "/".join(f"{error:.0e}" for error in errors))
    if not all(error < MAX_ERROR[args.device] for error in errors):
        cells.append("DIFFERS FROM EAGER")
    print(case, *cells, sep=" | ", flush=True)


def run(names, args, cache):
    started = {case: start(case, args, cache) for case in names}
    figures = {}
    for case, pipes in started.items():
        try:
            replies = [pipe.recv() for pipe in dict.fromkeys(pipes.values())]
            figures[case] = {name: f for reply in replies for name, f in reply.items()}
        except EOFError:
            print(case, "| FAILED", flush=True)
    if args.pause:
        input("Compiled. Press Enter once the machine is quiet.\n")
    for case in figures:
        measure(case, started[case], figures[case], args)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(DTYPE))
    parser.add_argument("cases", nargs="*", default=["models"], help="names, models or rewrites")
    for state in ("on", "off"):
        parser.add_argument(
            f"--{state}", action="append", default=[], help="also time a rewrite so"
        )
    parser.add_argument("--cache", help="keep compiled code here; compile times need an empty one")
    parser.add_argument("--together", action="store_true", help="compile all cases at once")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.05, help="length of one timing")
    args = parser.parse_args()

    rewrites = [name for name in cases.REWRITES if args.device == "cpu" or "onednn" not in name]
    sets = {"models": list(cases.MODELS[args.device]), "rewrites": rewrites}
    names = [name for given in args.cases for name in sets.get(given, [given])]
    if unknown := set(names) - {*sets["models"], *rewrites}:
        parser.error(f"unknown cases {sorted(unknown)}; choose from {sets}")
    print(timing.hardware(args.device), flush=True)
    with tempfile.TemporaryDirectory() as empty:
        for batch in [names] if args.together else [[name] for name in names]:
            run(batch, args, args.cache or empty)


if __name__ == "__main__":
    main()
