"""Measures ``generate()`` without running every token.

A token's cost depends only on how many came before it, and a long prompt reaches any such point in
one pass. So a few tokens are run for real, and those between them lie on straight lines.
"""

import itertools
from collections.abc import Callable
from typing import Any

from ..._measure.measurement import Measurement
from ..._measure.recorder import Record
from ..inputs.common import Inputs
from ..job import Job
from ..model.structure import setting
from .tokens import Counts, Generator, Token

MAX_TOKENS_RUN_IN_FULL = 16
TOLERANCE = 1e-4
"""How far a stretch of tokens may bend from a line, as a share of the FLOPs of all."""
# The token after a prompt still holds some of the prompt's temporaries. The next is a typical one.
_SETTLING_TOKENS = 3


def measure_generation(
    model: Any, job: Job, make_inputs: Callable[[int], Inputs], notes: list[str]
) -> tuple[Measurement, int]:
    """The measurement, and the size of the cache at the last token."""
    count, last = job.new_tokens, job.new_tokens - 1
    opening = count if count <= MAX_TOKENS_RUN_IN_FULL else _SETTLING_TOKENS + 1
    generator = Generator(model, job, make_inputs)
    tokens = dict(enumerate(generator.run(0, opening)))
    if opening == count:
        return Measurement(_joined(tokens)), tokens[last].cache_bytes

    if tokens[opening - 1].costs_as_much_as(tokens[opening - 2]):
        tokens[last] = tokens[opening - 1]  # A recurrent state, or a full window, does not grow.
    else:
        # A recurrent layer loops over a prompt, so a long one is slow even on meta.
        stretch = generator.has_recurrent_state and _stretching_works(generator, tokens)

        def token_at(index: int) -> Token:
            if index not in tokens:
                tokens[index] = _run_token(generator, index, stretch)
            return tokens[index]

        bends = [index for index in _window_ends(model, job) if opening <= index < last]
        _sample_until_straight(token_at, [opening - 1, *bends, last])
    notes.append(f"{len(tokens)} of the {count} tokens were measured, and the rest interpolated")
    return Measurement(_joined(tokens)), tokens[last].cache_bytes


def _run_token(generator: Generator, index: int, stretch_cache: bool) -> Token:
    return generator.run(index + 1 - _SETTLING_TOKENS, _SETTLING_TOKENS, stretch_cache)[-1]


def _stretching_works(generator: Generator, tokens: dict[int, Token]) -> bool:
    """Whether a stretched cache gives the token that a prompt does. A cache may hold more."""
    index = max(*tokens, MAX_TOKENS_RUN_IN_FULL - (generator.job.tokens or 1))
    expected = tokens.get(index) or _run_token(generator, index, stretch_cache=False)
    try:
        return _run_token(generator, index, stretch_cache=True).costs_as_much_as(expected)
    except Exception:
        return False


def _window_ends(model: Any, job: Job) -> list[int]:
    """The token that fills a sliding window is a bend that we need not search for."""
    window = setting(model.config, "sliding_window", "attention_chunk_size")
    prompt = 1 if model.config.is_encoder_decoder else job.tokens or 0
    return [window - prompt] if isinstance(window, int) else []


def _sample_until_straight(token_at: Callable[[int], Token], indices: list[int]) -> None:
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


def _joined(tokens: dict[int, Token]) -> Record:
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
