"""Rows of tokens, within the model's limits."""

import functools
from typing import Any

import torch

from ..job import DEFAULT_TOKENS, Job
from ..model.structure import accepted_by, is_diffusers, setting, text_config
from .common import Inputs, Maker
from .diffusion import prompt_length

_LIMITS = (
    "max_target_positions",
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "max_text_positions",
    "max_seq_len",
)


def position_limit(model: Any) -> int | None:
    """The longest row that the model is made for."""
    if is_diffusers(model):
        return None
    config = text_config(model.config)
    limits = (getattr(config, key, None) for key in _LIMITS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and "position" in name
        if is_table and module.num_embeddings == limit and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1  # They count on from the padding.
    return limit


def longest_prompt(model: Any, job: Job) -> int | None:
    """A decoder alone must also hold what it generates."""
    limit = position_limit(model)
    if limit and job.mode == "generate" and not model.config.is_encoder_decoder:
        return limit - job.new_tokens if limit > job.new_tokens else None
    return limit


def tokens_for(model: Any, job: Job) -> int:
    if job.tokens is not None:
        return job.tokens
    if is_diffusers(model):
        return prompt_length(model)
    return min(DEFAULT_TOKENS, longest_prompt(model, job) or DEFAULT_TOKENS)


def ordinary_tokens(model: Any, batch: int, tokens: int) -> torch.Tensor:
    """Special tokens sit at the ends of a vocabulary."""
    vocabulary = getattr(text_config(model.config), "vocab_size", None) or 2
    return torch.full((batch, tokens), vocabulary // 3, device="meta")


def token_inputs(model: Any, names: list[str], batch: int, tokens: int) -> Inputs:
    inputs = {n: ordinary_tokens(model, batch, tokens) for n in names if n.endswith("input_ids")}
    return inputs | (companions(model, inputs["input_ids"]) if "input_ids" in inputs else {})


def companions(model: Any, row: torch.Tensor) -> Inputs:
    """What a tokenizer gives with the tokens: a mask, a language, and their boxes on a page."""
    accepted, inputs = accepted_by(model.forward), {}
    if "attention_mask" in accepted:
        inputs["attention_mask"] = torch.ones_like(row)
    if "lang_ids" in accepted:
        inputs["lang_ids"] = row.new_zeros(len(row))
    if "bbox" in accepted:
        are_fractions = "visual_bbox" in accepted
        inputs["bbox"] = row.new_zeros(*row.shape, 4, dtype=model.dtype if are_fractions else None)
    return inputs


def codebook_makers(model: Any, words: Maker) -> list[Maker]:
    """Models of audio codes take several at each position, perhaps beside a text token."""
    decoder = getattr(model.config, "decoder_config", None)
    count = setting(model.config, "num_codebooks") or getattr(decoder, "num_channels", None)
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"

    def make(channels: int, batch: int, tokens: int) -> Inputs:
        inputs = words(batch, tokens)
        return inputs | {name: inputs[name][..., None].repeat(1, 1, channels)}

    return [functools.partial(make, channels) for channels in (count, count + 1)] if count else []
