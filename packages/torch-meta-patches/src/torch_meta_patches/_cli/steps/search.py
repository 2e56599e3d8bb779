"""Searches for the largest step that fits a GPU, or the fewest GPUs that a step fits."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..._measure.units import format_bytes
from ..errors import UsageError
from ..inputs.text import longest_prompt
from ..job import MAX_TOTAL_TOKENS, Job
from ..model.config_file import Settings
from .running import Result, Subject, prepared, run

MAX_FSDP = 1024
MAX_TENSOR_PARALLEL = 64


def largest_batch(subject: Subject, budget: int) -> Result:
    most = MAX_TOTAL_TOKENS // (subject.job.tokens or 1)

    def attempt(batch: int) -> Result:
        return run(subject, replace(subject.job, batch=batch))

    least = _must_fit(attempt(1), budget, "a batch of 1 needs")
    best = _largest(attempt, budget, 1, least, most)
    if best.job.batch == most:
        raise UsageError(f"{format_bytes(budget)} is absurdly large: a batch of {most} still fits")
    return best


def longest_context(subject: Subject, budget: int) -> Result:
    job, first = subject.job, subject.job.tokens or 1
    inputs, longer = (subject.make_inputs(1, tokens) for tokens in (first, first + 1))
    if all(getattr(inputs[n], "shape", None) == getattr(longer[n], "shape", None) for n in inputs):
        raise UsageError(f"--search tokens: {subject.description.architecture} takes no tokens")
    row = inputs.get("input_ids")
    taken_by_images = 0 if row is None else row.shape[1] - first
    most, reason = MAX_TOTAL_TOKENS // job.batch, "the search goes no further"
    if (limit := longest_prompt(subject.model, job)) and 0 < limit - taken_by_images <= most:
        most, reason = limit - taken_by_images, "the model has no more positions"

    def attempt(tokens: int) -> Result:
        return run(subject, replace(job, tokens=tokens))

    # Some models cannot run on very short rows, so those are tried only if they must be.
    first = min(first, most)
    result = attempt(first)
    if result.measurement.peak_bytes > budget:
        first, most, result = 1, first, _must_fit(attempt(1), budget, "a row of 1 token needs")
    best = _largest(attempt, budget, first, result, most)
    if best.job.tokens == most:
        best.notes.append(f"{most} tokens fit, and {reason}")
    return best


def fewest_gpus(settings: Settings, job: Job, budget: int, fixed: Collection[str]) -> Result:
    """Training adds FSDP ranks, and serving tensor-parallel ones, unless that number is fixed."""
    if "tensor_parallel" in fixed or (job.mode == "train" and "fsdp" not in fixed):
        return _fewest_shards(settings, job, budget)
    from ..model.tensor_parallel import IndivisibleError, possible_sizes

    with prepared(settings, job) as subject:
        sizes = possible_sizes(subject.model, MAX_TENSOR_PARALLEL)
        result = run(subject, subject.job)
    for size in sizes:
        if result.measurement.peak_bytes <= budget:
            break
        with contextlib.suppress(IndivisibleError):
            result = _run_alone(settings, replace(job, tensor_parallel=size))
    most = f"--tensor-parallel {result.job.tensor_parallel}, the most that was possible, needs"
    return _must_fit(result, budget, most)


def _fewest_shards(settings: Settings, job: Job, budget: int) -> Result:
    """A rank's peak is nearly a constant plus a share, which is a line in one over the ranks."""

    def attempt(ranks: int) -> Result:
        return _run_alone(settings, replace(job, fsdp=ranks))

    alone = attempt(1)
    if alone.measurement.peak_bytes <= budget:
        return alone
    too_few, enough, best = 1, MAX_FSDP + 1, alone
    points = [(1.0, alone.measurement.peak_bytes)]
    ranks = min(math.ceil(alone.measurement.peak_bytes / budget), MAX_FSDP)
    while enough - too_few > 1:
        result = attempt(ranks)
        if result.measurement.peak_bytes <= budget:
            enough, best = ranks, result
        elif ranks == MAX_FSDP:
            _must_fit(result, budget, f"even with --fsdp {MAX_FSDP}, each GPU needs")
        else:
            too_few = ranks
        points.append((1 / ranks, result.measurement.peak_bytes))
        share = _crossing(points, budget)
        guess = math.ceil(1 / share) if share is not None and share > 0 else MAX_FSDP
        if enough <= MAX_FSDP and not too_few <= guess <= enough:
            guess = (too_few + enough) // 2
        ranks = min(max(guess, too_few + 1), enough - 1)
    return best


def _run_alone(settings: Settings, job: Job) -> Result:
    with prepared(settings, job) as subject:
        return run(subject, subject.job)


def _must_fit(result: Result, budget: int, what_needs: str) -> Result:
    if (peak := result.measurement.peak_bytes) > budget:
        weights = format_bytes(result.measurement.at_peak.weights)
        raise UsageError(
            f"nothing fits in {format_bytes(budget)}: {what_needs} {format_bytes(peak)}, of which "
            f"{weights} is weights",
            [*result.assumptions, *result.notes],
        )
    return result


def _crossing(points: Sequence[tuple[float, int]], budget: int) -> float | None:
    """Where the line through the last two peaks meets the budget, if it rises."""
    (before, peak_before), (latest, peak) = points[-2:]
    slope = (peak - peak_before) / (latest - before)
    return latest + (budget - peak) / slope if slope > 0 else None


def _largest(
    attempt: Callable[[int], Result], budget: int, fits: int, best: Result, most: int
) -> Result:
    """Memory grows almost linearly, so interpolating from a size that fits takes few runs."""
    too_big, guess = most + 1, 2 * fits
    points: list[tuple[float, int]] = [(fits, best.measurement.peak_bytes)]
    while too_big - fits > 1:
        size = min(max(guess, fits + 1), too_big - 1)
        result = attempt(size)
        if result.measurement.peak_bytes <= budget:
            fits, best = size, result
        else:
            too_big = size
        points.append((size, result.measurement.peak_bytes))
        crossing = _crossing(points, budget)
        guess = 8 * size if crossing is None else min(math.floor(crossing), 64 * size)
        if too_big <= most and not fits <= guess <= too_big:
            guess = (fits + too_big) // 2
    return best
