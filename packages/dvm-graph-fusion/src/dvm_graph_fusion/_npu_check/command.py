"""Compares every fused op, and a few models, with eager PyTorch on your NPU."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .. import _report
from .._compat import enable_python_dispatcher
from .._frontend.rewrite import fuse_graph
from .._ir.dtypes import dtype_named
from .._ir.errors import DeclinedError
from .._options import Options
from .._routes.backend import backend
from .._routes.graph_function import add_region_call, generate
from .._runtime.region import Region
from .._targets.ascend import toolkit
from .._targets.ascend.runner import AscendRunner
from .cases import CASES, MODELS, ROWS, Case, Model

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Four roundings in 16 bits. Other dtypes must match exactly."""

_ROW = "{:<20}  {:<8}  {:>7}  {:>7}  {}"


class Outcome(NamedTuple):
    actual: Sequence[torch.Tensor]
    expected: Sequence[torch.Tensor]
    regions: Sequence[Region]


def run_case(case: Case, dtype: torch.dtype, device: torch.device) -> Outcome:
    args = case.arguments(dtype, device)
    with enable_python_dispatcher():
        module = make_fx(case.function, tracing_mode="symbolic" if case.dynamic else "fake")(*args)
    if case.dynamic:
        _fix_all_but_rows(module)
    fuse_graph(module.graph, Options(), add_region_call, donate=False)
    source = generate(module.graph, module, inputs_are_guarded=False)
    run = source.load()
    calls = [args, case.arguments(dtype, device, extra_rows=13)] if case.dynamic else [args]
    actual = [run(list(call)) for call in calls]
    return Outcome(actual, [case.function(*call) for call in calls], source.regions)


def _fix_all_but_rows(module: torch.fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="placeholder"):
        for size in node.meta["val"].shape:
            if size.node.hint != ROWS:
                int(size)  # This specialises the size.


def run_model(model: Model, device: torch.device) -> Outcome:
    """The output and every gradient of one training step."""
    torch.manual_seed(0)
    module = model.build().to(device, model.dtype)
    x = torch.randn(model.shape).to(device, model.dtype).requires_grad_()

    def step(forward: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        output = forward(x)
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        return [output, *torch.autograd.grad(output, [x, *module.parameters()], grad)]

    _report.report(clear=True)
    actual = step(torch.compile(module, backend=backend, dynamic=False))
    return Outcome(actual, step(module), _report.report().regions)


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to each expected value, or to their mean size where that is larger."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    ours, eager = actual.detach().cpu().double(), expected.detach().cpu().double()
    size = eager.abs().nan_to_num(0, 0)
    errors = (ours - eager).abs() / size.clamp(min=max(float(size.mean()), 1e-30))
    is_same = (ours == eager) | (ours.isnan() & eager.isnan())
    return float(errors.masked_fill(is_same, 0).nan_to_num(float("inf"), float("inf")).max())


def _judge(outcome: Outcome, slack: float) -> tuple[str, str, str]:
    """The error and the limit of the result that is nearest its limit, and the verdict."""
    pairs = zip(outcome.actual, outcome.expected, strict=True)
    scored = [(largest_error(a, e), slack * TOLERANCES.get(e.dtype, 0)) for a, e in pairs]
    error, limit = max(scored, key=lambda pair: pair[0] - pair[1])
    runners = [region._machine for region in outcome.regions]
    launched = runners and all(isinstance(r, AscendRunner) and r.last_kernels for r in runners)
    verdict = "WRONG" if error > limit else "ok" if launched else "NOT FUSED"
    return f"{error:.1e}", f"{limit:.1e}", verdict


def _rows(device: torch.device, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    def row(name: str, dtype: Any, slack: float, run: Callable[..., Outcome], *args: Any) -> Any:
        try:
            return name, dtype_named(dtype).name, *_judge(run(*args, device), slack)
        except Exception as error:  # One broken op must not hide the others.
            summary = str(error).strip().partition("\n")[0]
            return name, dtype_named(dtype).name, "", "", f"ERROR {type(error).__name__}: {summary}"

    for case in (case for case in CASES if not names or case.name in names):
        for dtype in case.dtypes:
            if not (toolkit.load().is_950 and torch.int64 in (dtype, case.result)):
                yield row(case.name, dtype, 1, run_case, case, dtype)
    for model in (model for model in MODELS if not names or model.name in names):
        # Eager rounds after every op, and a fused region only at its end.
        yield row(model.name, model.dtype, 5, run_model, model)


def _usable_device(name: str) -> torch.device:
    toolkit.load()
    device = torch.device(name)
    if device.type != "npu":
        raise DeclinedError(f"{name} is not an NPU")
    numbers = torch.arange(64.0)
    if not torch.equal((numbers.to(device) + 1).cpu(), numbers + 1):
        raise DeclinedError(f"eager PyTorch on {name} does not add correctly, so it cannot judge")
    return device


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if every row is ok, 1 if any is not, and 2 if nothing could be checked."""
    parser = argparse.ArgumentParser(prog="dvm-npu-check", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="case", help="run only these rows")
    parser.add_argument("--device", default="npu:0", help="default: %(default)s")
    chosen = parser.parse_args(arguments)
    valid = [case.name for case in CASES] + [model.name for model in MODELS]
    if unknown := [name for name in chosen.names if name not in valid]:
        parser.error(f"unknown case {unknown[0]!r}; the cases are: {', '.join(valid)}")
    try:
        device = _usable_device(chosen.device)
    except (DeclinedError, RuntimeError) as reason:
        print(f"Nothing was checked: {reason}", file=sys.stderr)
        return 2

    print(f"torch {torch.__version__} on {device}\n")
    print(_ROW.format("case", "dtype", "error", "limit", "result"))
    verdicts = []
    for row in _rows(device, chosen.names):
        print(_ROW.format(*row), flush=True)  # Each at once, in case the next kernel crashes.
        verdicts.append(row[-1] == "ok")
    print(f"\n{sum(verdicts)} of {len(verdicts)} ok")
    return 0 if all(verdicts) else 1
