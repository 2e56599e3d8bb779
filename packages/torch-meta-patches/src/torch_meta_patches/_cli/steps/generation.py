"""Measures ``generate()`` without running every token.

A token's cost depends only on how many came before it, and a long prompt reaches any such point in
one pass. So a few tokens are run for real, and those between them lie on straight lines.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._measure.measurement import Measurement, recording
from ..._measure.recorder import Record, held_by
from ..errors import UsageError
from ..inputs.common import Inputs
from ..inputs.text import ordinary_tokens
from ..job import Job
from ..model.structure import setting

MAX_TOKENS_RUN_IN_FULL = 16
TOLERANCE = 1e-4
"""How far a stretch of tokens may bend from a line, as a share of the FLOPs of all."""
# The token after a prompt still holds some of the prompt's temporaries. The next is a typical one.
_SETTLING_TOKENS = 3

Counts = collections.Counter[Any]
"""FLOPs by the name of a module, and traffic by its own keys."""


class _EnoughError(Exception):
    pass


@dataclass(frozen=True)
class _Token:
    """The work of choosing one token."""

    record: Record
    first_moment: int
    last_moment: int
    counts: Counts
    cache_bytes: int

    @property
    def flops(self) -> int:
        return sum(count for key, count in self.counts.items() if isinstance(key, str))


def measure_generation(
    model: Any, job: Job, make_inputs: Callable[[int], Inputs], notes: list[str]
) -> tuple[Measurement, int]:
    """The measurement, and the size of the cache at the last token."""
    count, last = job.new_tokens, job.new_tokens - 1
    opening = count if count <= MAX_TOKENS_RUN_IN_FULL else _SETTLING_TOKENS + 1
    tokens = dict(enumerate(_generate(model, job, make_inputs, 0, opening)))

    def token_at(index: int) -> _Token:
        if index not in tokens:
            skipped = index + 1 - _SETTLING_TOKENS
            tokens[index] = _generate(model, job, make_inputs, skipped, _SETTLING_TOKENS)[-1]
        return tokens[index]

    if opening < count:
        before, latest = tokens[opening - 2], tokens[opening - 1]
        if (before.counts, before.cache_bytes) == (latest.counts, latest.cache_bytes):
            tokens[last] = latest  # A recurrent state, or a full window, has stopped growing.
        else:
            bends = [index for index in _window_ends(model, job) if opening <= index < last]
            _sample_until_straight(token_at, [opening - 1, *bends, last])
        notes.append(f"{len(tokens)} of the {count} tokens were run, and the rest interpolated")
    return Measurement(_joined(tokens)), tokens[last].cache_bytes


def _window_ends(model: Any, job: Job) -> list[int]:
    """The token that fills a sliding window is a bend that we need not search for."""
    window = setting(model.config, "sliding_window", "attention_chunk_size")
    prompt = 1 if model.config.is_encoder_decoder else job.tokens or 0
    return [window - prompt] if isinstance(window, int) else []


def _sample_until_straight(token_at: Callable[[int], _Token], indices: list[int]) -> None:
    stretches = list(itertools.pairwise(indices))
    total = sum((token_at(a).flops + token_at(b).flops) * (b - a) / 2 for a, b in stretches)
    while stretches:
        start, end = stretches.pop()
        middle = (start + end) // 2
        if middle == start:
            continue
        slope = (token_at(end).flops - token_at(start).flops) / (end - start)
        bend = abs(token_at(start).flops + slope * (middle - start) - token_at(middle).flops)
        if bend * (end - start) / 2 > TOLERANCE * total:
            stretches += [(start, middle), (middle, end)]


def _joined(tokens: dict[int, _Token]) -> Record:
    ordered = sorted(tokens.items())
    total = tokens[0].counts.copy()
    for (start, before), (end, after) in itertools.pairwise(ordered):
        for key in before.counts | after.counts:
            rise = after.counts[key] - before.counts[key]
            total[key] += (end - start) * before.counts[key] + rise * (end - start + 1) // 2
    record = Record(tokens[0].record.modules)
    record.log.now = -1
    for _, token in ordered:
        record.log.append(token.record.log, token.first_moment, token.last_moment)
    for key, count in total.items():
        counter: Counts = record.flops if isinstance(key, str) else record.traffic
        counter[key] = count
    return record


def _generate(
    model: Any, job: Job, make_inputs: Callable[[int], Inputs], skipped: int, count: int
) -> list[_Token]:
    """Run ``count`` tokens, with those that are skipped given as part of the prompt."""
    tokens: list[_Token] = []
    so_far: Counts = collections.Counter()
    cache_bytes = 0

    def after_forward(_: Any, __: Any, output: Any) -> None:
        nonlocal cache_bytes
        if (size := _cache_bytes(output)) is not None:
            cache_bytes = size

    def after_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal so_far
        counts: Counts = collections.Counter(record.flops)
        counts.update(record.traffic)
        first = tokens[-1].last_moment + 1 if tokens else 0
        tokens.append(_Token(record, first, record.log.now, counts - so_far, cache_bytes))
        so_far = counts
        if len(tokens) == count:
            raise _EnoughError
        return scores

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if getattr(module, "generation_config", None) is not None:
                # A generate() of the model's own may take its end token from here all the same.
                module.generation_config.eos_token_id = None
                stack.enter_context(module.register_forward_hook(after_forward))
        record = stack.enter_context(recording(model))
        stack.enter_context(contextlib.suppress(_EnoughError))
        model.generate(
            **_prompt(model, job, make_inputs, skipped),
            max_new_tokens=job.new_tokens - skipped,
            eos_token_id=None,
            use_cache=True,
            synced_gpus=False,
            logits_processor=[after_token],
        )
    if len(tokens) < count:
        raise UsageError(f"generate() stopped by itself after {skipped + len(tokens)} tokens")
    return tokens


def _prompt(model: Any, job: Job, make_inputs: Callable[[int], Inputs], skipped: int) -> Inputs:
    assert job.tokens is not None
    if not model.config.is_encoder_decoder:
        return make_inputs(job.tokens + skipped)
    inputs = make_inputs(job.tokens)
    inputs.pop("decoder_input_ids", None)
    if skipped:
        start = model.generation_config.decoder_start_token_id
        inputs["decoder_input_ids"] = ordinary_tokens(model, job.batch, 1 + skipped)
        inputs["decoder_input_ids"][:, 0] = (
            model.generation_config.bos_token_id if start is None else start
        )
    return inputs


def _cache_bytes(output: Any) -> int | None:
    from transformers.generation.utils import ALL_CACHE_NAMES

    caches = [
        output[name] for name in ALL_CACHE_NAMES if isinstance(output, dict) and name in output
    ]
    return sum(tensor.nbytes for tensor in held_by(caches) if tensor.is_meta) if caches else None
