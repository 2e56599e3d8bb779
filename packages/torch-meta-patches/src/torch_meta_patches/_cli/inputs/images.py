"""Images, for models of images alone and for vision-language models."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..job import Job
from ..model.structure import accepted_by, configs_in, setting
from .common import Inputs, Maker, samples
from .text import companions, ordinary_tokens

DEFAULT_SIDE = 224
DEFAULT_SIDE_BESIDE_TEXT = 448
# Inputs that are 1 where a token stands for an image.
_MARKERS = ("token_type_ids", "mm_token_type_ids", "image_embeds_position_mask")

Layout = Callable[[int, int], Inputs]
"""Makes the image inputs for a number of rows, and of images in each."""


def _vision_config(config: Any) -> Any:
    parts = (getattr(config, name, None) for name in ("vision_config", "encoder"))
    inner = next((part for part in parts if part is not None), None)
    return config if inner is None else _vision_config(inner)


def _image_shape(model: Any, job: Job, default_side: int) -> tuple[int, int, int]:
    vision = _vision_config(model.config)
    size = job.image_size or getattr(vision, "image_size", None) or default_side
    if isinstance(size, dict):
        size = size["height"], size["width"]
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)
    return setting(vision, "num_channels", "in_channels") or 3, height, width


def pixel_makers(model: Any, job: Job) -> list[Maker]:
    dtype, shape = model.dtype, _image_shape(model, job, DEFAULT_SIDE)
    frames = setting(_vision_config(model.config), "num_frames")

    resizes = job.image_size and "interpolate_pos_encoding" in accepted_by(model.forward)
    options = {"interpolate_pos_encoding": True} if resizes else {}

    def maker(*leading: int) -> Maker:
        return lambda batch, _: {"pixel_values": samples(dtype, batch, *leading, *shape), **options}

    def processed(batch: int, _: int) -> Inputs:
        return _from_processor(model, shape, batch, 1)

    if frames:
        return [maker(frames), maker()]
    # A processor would scale an image of the user's size back to its own.
    return [maker(), maker(1)] if job.image_size else [maker(), processed, maker(1)]


def patch_makers(model: Any, job: Job) -> list[Maker]:
    shape = _image_shape(model, job, DEFAULT_SIDE)
    return [lambda batch, _: _from_processor(model, shape, batch, 1)]


def layouts(model: Any, job: Job) -> Iterator[Layout]:
    """The ways in which vision towers take images, the likeliest first."""
    dtype, accepted = model.dtype, accepted_by(model.forward)
    shape = _image_shape(model, job, DEFAULT_SIDE_BESIDE_TEXT)

    def stacked(rows: int, each: int) -> Inputs:
        return {"pixel_values": samples(dtype, rows * each, *shape)}

    def stacked_with_sizes(rows: int, each: int) -> Inputs:
        sizes = torch.tensor([shape[1:]] * (rows * each), device="meta")
        return stacked(rows, each) | {"image_sizes": sizes}

    if "image_grid_thw" in accepted:
        side = job.image_size or DEFAULT_SIDE_BESIDE_TEXT
        yield from (
            functools.partial(_grid_of_patches, model, side, flat) for flat in (True, False)
        )
    yield stacked
    if "image_sizes" in accepted:
        yield stacked_with_sizes
    yield lambda rows, each: {"pixel_values": samples(dtype, rows, each, *shape)}
    yield functools.partial(_from_processor, model, shape)


def _grid_of_patches(model: Any, side: int, is_flat: bool, rows: int, each: int) -> Inputs:
    """Images of any size, cut into patches that are laid end to end."""
    vision = _vision_config(model.config)
    patch, merge = vision.patch_size, setting(vision, "spatial_merge_size", "merge_size") or 1
    patches = max(1, round(side / patch / merge)) * merge
    frames = setting(vision, "temporal_patch_size", "patch_temporal") or 1
    channels = setting(vision, "in_channels") or 3
    shape = (channels * frames * patch**2,) if is_flat else (channels, patch, patch)
    return {
        "pixel_values": samples(model.dtype, rows * each * patches**2, *shape),
        "image_grid_thw": torch.tensor([[1, patches, patches]] * (rows * each), device="meta"),
    }


def _from_processor(model: Any, shape: tuple[int, int, int], rows: int, each: int) -> Inputs:
    """What the architecture's own image processor makes of a row, repeated for the others."""
    from PIL import Image
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    config = model.config
    known = [part for part in configs_in(config) if type(part) in IMAGE_PROCESSOR_MAPPING]
    if not known:
        raise LookupError(f"transformers has no image processor for {config.model_type}")
    backends: Any = IMAGE_PROCESSOR_MAPPING[type(known[0])]
    processor_class = backends.get("pil") or backends["torchvision"]
    overrides = {
        key: value
        for key in ("patch_size", "temporal_patch_size", "image_grid_pinpoints")
        if hasattr(processor_class, key)
        and (value := setting(_vision_config(config), key) or setting(config, key))
        and type(value) is type(getattr(processor_class, key) or value)
    }
    if side := getattr(_vision_config(config), "image_size", None):
        for key in ("size", "crop_size"):  # Its defaults may be those of another checkpoint.
            default = getattr(processor_class, key, None)
            if isinstance(side, int) and default and "longest_edge" not in default:
                overrides[key] = dict.fromkeys(default, side)
    image = Image.new("RGB", (shape[2], shape[1]), "gray")
    made = processor_class(**overrides)([[image] * each], return_tensors="pt")
    accepted = accepted_by(model.forward)
    return {
        name: _repeated(value, rows, model.dtype)
        for name, value in made.items()
        if name in accepted
    }


def _repeated(value: Any, rows: int, dtype: torch.dtype) -> Any:
    if not isinstance(value, torch.Tensor):
        return value * rows if isinstance(value, list) else value
    if value.is_floating_point():
        return samples(dtype, rows * len(value), *value.shape[1:])
    return torch.cat([value.to("meta")] * rows)


def with_placeholders(model: Any, job: Job, words: Maker, layout: Layout) -> Maker:
    """Each row starts with a placeholder token for every feature of its images."""
    accepted, token = accepted_by(model.forward), _placeholder_token(model)

    @functools.cache
    def placeholders() -> list[int]:
        if token is None or (count := _features_per_image(model, words, layout)) is None:
            return []  # The text attends to the images, or the model adds them to the row itself.
        separator = setting(model.config, "vision_start_token_id", "image_start_token_id")
        separator = int(ordinary_tokens(model, 1, 1)) if separator is None else separator
        return [separator, *[token] * count] * job.images

    def make(batch: int, tokens: int) -> Inputs:
        prefix = placeholders()
        inputs = words(batch, tokens) | layout(batch, job.images)
        row = inputs["input_ids"]
        if prefix:
            row = torch.cat([torch.tensor(prefix, device="meta").expand(batch, -1), row], dim=1)
            inputs |= {"input_ids": row} | companions(model, row)
            inputs |= {name: row.eq(prefix[-1]).long() for name in _MARKERS if name in accepted}
        if "image_attention_mask" in accepted:
            inputs["image_attention_mask"] = row.new_ones(*row.shape, job.images)
        if "cross_attention_mask" in accepted:  # It has a flag for each tile of each image.
            inputs["cross_attention_mask"] = row.new_ones(
                *row.shape, *inputs["pixel_values"].shape[1:3]
            )
        return inputs

    return make


def _placeholder_token(model: Any) -> int | None:
    """Any id will do where the config leaves it to the tokenizer."""
    config = model.config
    if (token := setting(config, "image_token_id", "image_token_index")) is not None:
        return token
    if hasattr(config, "image_token_id"):
        config.image_token_id = 0
    elif "image_embeds_position_mask" not in accepted_by(model.forward):
        return None
    return 0


def _features_per_image(model: Any, words: Maker, layout: Layout) -> int | None:
    owners = (owner for owner in (model.base_model, model) if hasattr(owner, "get_image_features"))
    if (owner := next(owners, None)) is None:
        return None
    accepted = accepted_by(owner.get_image_features)
    made = words(1, 1) | layout(1, 1)
    inputs = {name: value for name, value in made.items() if name in accepted}
    with torch.no_grad():
        output = owner.get_image_features(**inputs)
    features = getattr(output, "pooler_output", output)
    parts = [features] if isinstance(features, torch.Tensor) else features
    return sum(part.numel() // part.shape[-1] for part in parts)
