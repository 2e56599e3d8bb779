"""Runs a few tokens of ``generate()`` at any point of a generation, and measures each."""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._measure.measurement import recording
from ..._measure.recorder import Record, held_by
from ..errors import UsageError
from ..inputs.common import Inputs
from ..inputs.text import ordinary_tokens
from ..job import Job

Counts = collections.Counter[Any]
"""FLOPs by the name of a module, and traffic by its own keys."""

_SETTINGS = {"eos_token_id": None, "use_cache": True, "synced_gpus": False}


class _EnoughError(Exception):
    pass


@dataclass(frozen=True)
class Token:
    """The work of choosing one token."""

    record: Record
    first_moment: int
    last_moment: int
    counts: Counts
    cache_bytes: int

    @property
    def flops(self) -> int:
        return sum(count for key, count in self.counts.items() if isinstance(key, str))

    def costs_as_much_as(self, other: "Token") -> bool:
        return (self.counts, self.cache_bytes) == (other.counts, other.cache_bytes)


class Generator:
    def __init__(self, model: Any, job: Job, make_inputs: Callable[[int], Inputs]) -> None:
        self.model, self.job, self.make_inputs = model, job, make_inputs
        self.has_recurrent_state = False
        self._cache_bytes = 0

    def run(self, skipped: int, count: int, stretch_cache: bool = False) -> list[Token]:
        """Run ``count`` tokens, with those that are skipped given as part of the prompt."""
        tokens: list[Token] = []
        so_far: Counts = collections.Counter()

        def after_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal so_far
            counts: Counts = collections.Counter(record.flops)
            counts.update(record.traffic)
            first = tokens[-1].last_moment + 1 if tokens else 0
            tokens.append(Token(record, first, record.log.now, counts - so_far, self._cache_bytes))
            so_far = counts
            if len(tokens) == count:
                raise _EnoughError
            return scores

        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if getattr(module, "generation_config", None) is not None:
                    # A generate() of the model's own may take its end token from here all the same.
                    module.generation_config.eos_token_id = None
                    hook = module.register_forward_hook(self._weigh_cache, with_kwargs=True)
                    stack.enter_context(hook)
            record = stack.enter_context(recording(self.model))
            stack.enter_context(contextlib.suppress(_EnoughError))
            inputs = self._prompt(skipped)
            if stretch_cache:
                inputs |= self._stretched_cache(inputs["input_ids"].shape[1] - 1)
            remaining = self.job.new_tokens - skipped
            self.model.generate(
                **inputs, **_SETTINGS, max_new_tokens=remaining, logits_processor=[after_token]
            )
        if len(tokens) < count:
            raise UsageError(f"generate() stopped by itself after {skipped + len(tokens)} tokens")
        return tokens

    def _prompt(self, skipped: int) -> Inputs:
        model, tokens = self.model, self.job.tokens or 1
        if not model.config.is_encoder_decoder:
            return self.make_inputs(tokens + skipped)
        inputs = self.make_inputs(tokens)
        inputs.pop("decoder_input_ids", None)
        settings = model.generation_config
        if settings.decoder_start_token_id is None:  # A config may leave it to another file.
            settings.decoder_start_token_id = settings.bos_token_id or 0
        if skipped:
            inputs["decoder_input_ids"] = ordinary_tokens(model, self.job.batch, 1 + skipped)
            inputs["decoder_input_ids"][:, 0] = settings.decoder_start_token_id
        return inputs

    def _stretched_cache(self, length: int) -> Inputs:
        """The cache of a short prompt, with keys and values added as if it had been long."""
        short = self.make_inputs(2)
        output = self.model.generate(
            **short, **_SETTINGS, max_new_tokens=1, return_dict_in_generate=True
        )
        name, cache = next(iter(_caches_in(output).items()))
        missing = length - short["input_ids"].shape[1]
        for layer in cache.layers:
            if getattr(layer, "keys", None) is not None:
                held = layer.keys, layer.values
                layer.update(*(t.new_empty(*t.shape[:-2], missing, t.shape[-1]) for t in held))
            if hasattr(layer, "cumulative_length_linear"):  # A recurrent layer counts its tokens.
                layer.cumulative_length_linear += missing
        return {name: cache}

    def _weigh_cache(self, _: Any, __: Any, inputs: Inputs, output: Any) -> None:
        # Some models fill the cache that they are given, and do not return it.
        if caches := _caches_in(output) or _caches_in(inputs):
            self._cache_bytes = sum(tensor.nbytes for tensor in held_by(caches) if tensor.is_meta)
            layers = [layer for cache in caches.values() for layer in getattr(cache, "layers", ())]
            self.has_recurrent_state = any(hasattr(layer, "recurrent_states") for layer in layers)


def _caches_in(output: Any) -> dict[str, Any]:
    from transformers.generation.utils import ALL_CACHE_NAMES

    names = ALL_CACHE_NAMES if isinstance(output, dict) else ()
    return {name: output[name] for name in names if name in output}
