"""Chooses a way to make a model's inputs, trying the model on each where the config is silent."""

import functools
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from ..errors import UsageError, summary_of
from ..job import Job
from ..model.structure import accepted_by, is_diffusers
from . import audio, diffusion, images, text
from .common import Inputs, Maker, cannot_make, without_cache

_BY_NAME: dict[str, Callable[[Any, Job], list[Maker]]] = {
    "pixel_values": images.pixel_makers,
    "flattened_patches": images.patch_makers,
    "input_features": audio.feature_makers,
    "input_values": audio.waveform_makers,
}


def input_maker(model: Any, job: Job, notes: list[str]) -> Maker:
    if is_diffusers(model):
        return diffusion.maker(model, job, notes)
    if job.frames:
        raise UsageError("--frames is for the video models of diffusers")
    names, accepted = _needed(model), accepted_by(model.forward)
    main = next((name for name in names if not name.endswith("input_ids")), None)
    if _describes_images(model, main) or (main is None and job.images):
        names = ["input_ids", *(name for name in names if name != main)]
        words = functools.partial(text.token_inputs, model, names)
        return _with_images(model, replace(job, images=job.images or 1), words, notes)
    words = functools.partial(text.token_inputs, model, names)
    if job.images > 1 or (job.images and main != "pixel_values"):
        raise UsageError(f"--images does not apply: {type(model).__name__} takes one {main} a row")
    if job.image_size and main not in ("pixel_values", "flattened_patches"):
        raise UsageError("--image-size needs a model of images, or --images")
    if main is None:
        towers = {"pixel_values": "--images adds images", "input_features": "no audio is made up"}
        for name, advice in towers.items():
            if name in accepted:
                notes.append(f"the input is text alone, so {name} is left out: {advice}")
        makers: list[Maker] = [words, *text.codebook_makers(model, words)]
    elif main in _BY_NAME:
        makers = [_joined(words, other) for other in _BY_NAME[main](model, job)]
    else:
        raise cannot_make(model, main)
    if len(makers) == 1:
        return makers[0]
    return _first_that_runs(model, job, main or names[-1], makers)


def _describes_images(model: Any, main: str | None) -> bool:
    """Whether it is a decoder of text that cannot run without an image."""
    accepted = accepted_by(model.forward)
    if "input_ids" not in accepted or not model.can_generate():
        return False
    return main == "pixel_values" or {"pixel_values", "image_attention_mask"} <= accepted.keys()


def _needed(model: Any) -> list[str]:
    """The model's main input, and whatever else its forward cannot do without."""
    accepted, main = accepted_by(model.forward), model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if main == "inputs":  # It takes any kind, and also names the one that its head is for.
        kinds = ("input_ids", "pixel_values", "input_values")
        names = [name for name in kinds if name in accepted][:1] or names
    if "return_loss" in accepted:  # Contrastive models compare two kinds of input.
        names += [
            name for name in ("input_ids", "pixel_values", "input_features") if name in accepted
        ]
    for name, parameter in accepted.items():
        if (
            parameter.default is parameter.empty
            and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ):
            names.append(name)
    if model.config.is_encoder_decoder and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    return list(dict.fromkeys(names))


def _joined(first: Maker, second: Maker) -> Maker:
    return lambda batch, tokens: first(batch, tokens) | second(batch, tokens)


def _with_images(model: Any, job: Job, words: Maker, notes: list[str]) -> Maker:
    if "pixel_values" not in accepted_by(model.forward):
        raise UsageError(f"--images does not apply: {type(model).__name__} takes no pixel_values")
    layouts = images.layouts(model, job)
    makers = (images.with_placeholders(model, job, words, layout) for layout in layouts)
    maker = _first_that_runs(model, job, "pixel_values", makers)
    inputs: Inputs = maker(1, 1)
    shape, added = tuple(inputs["pixel_values"].shape), inputs["input_ids"].shape[1] - 1
    notes.append(f"a row's images are pixel_values of shape {shape}, and add {added} tokens to it")
    if job.image_size and len(shape) > 3 and shape[-2:] != (job.image_size, job.image_size):
        notes.append(f"the model takes --image-size {job.image_size} only resized or in pieces")
    return maker


def _first_that_runs(model: Any, job: Job, name: str, makers: Iterable[Maker]) -> Maker:
    failures = []
    for maker in makers:
        try:
            with torch.no_grad():
                model.eval()(**maker(1, text.tokens_for(model, job)), **without_cache(model))
        except Exception as error:
            failures.append((len(traceback.extract_tb(error.__traceback__)), summary_of(error)))
        else:
            return maker
    _, furthest = max(failures)
    raise cannot_make(model, name, furthest)
