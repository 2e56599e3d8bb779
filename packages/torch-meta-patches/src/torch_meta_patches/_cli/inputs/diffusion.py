"""Latents, timesteps and prompts for the UNets and transformers of diffusers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..errors import UsageError
from ..job import Job
from ..model.structure import accepted_by
from .common import Inputs, Maker, cannot_make, samples

PIXELS_PER_LATENT = 8
DEFAULT_SIDE = 64
DEFAULT_FRAMES = 4
_PROMPT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cap_feat_dim",
    "cross_attention_dim",
)


def _setting(model: Any, *names: str) -> Any:
    value = next((model.config[name] for name in names if model.config.get(name)), None)
    return value[0] if isinstance(value, list | tuple) else value


def _is_unet(model: Any) -> bool:
    return "sample" in accepted_by(model.forward)


def prompt_length(model: Any) -> int:
    """CLIP's window for a UNet, and the usual T5 window for a transformer."""
    limit = _setting(model, "max_text_seq_length", "max_sequence_length", "text_len")
    return limit or (77 if _is_unet(model) else 512)


def maker(model: Any, job: Job, notes: list[str]) -> Maker:
    if job.images:
        raise UsageError("--images is for vision-language models; use --batch")
    accepted = accepted_by(model.forward)
    main = next(iter(accepted))
    if main not in ("sample", "hidden_states"):
        raise cannot_make(model, main)
    grid = _grid(model, job)
    latent = _latent_shape(model, grid)
    scale = f", taking a latent to be {PIXELS_PER_LATENT} pixels wide" if job.image_size else ""
    notes.append(f"a row's {main} has the shape {latent}{scale if _is_latent(model) else ''}")

    def make(batch: int, tokens: int) -> Inputs:
        recipes = _recipes(model, grid, batch, tokens)
        inputs = {main: samples(model.dtype, batch, *latent)}
        for name, parameter in list(accepted.items())[1:]:
            value = recipes[name]() if name in recipes else None
            if value is not None:
                inputs[name] = value
            elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
                raise cannot_make(model, name)
        return inputs

    return make


def _is_latent(model: Any) -> bool:
    return _setting(model, "in_channels") not in (1, 2, 3)


def _is_packed(model: Any) -> bool:
    """Whether it takes a row of patches, and is told apart where each lies."""
    return not accepted_by(model.forward).keys().isdisjoint({"img_ids", "img_shapes", "height"})


def _grid(model: Any, job: Job) -> tuple[int, ...]:
    """The latent's frames if it has any, and its sides."""
    name = type(model).__name__
    size = model.config.get("sample_size") or DEFAULT_SIDE * (2 if _is_packed(model) else 1)
    if model.config.get("sample_height"):
        size = model.config["sample_height"], model.config["sample_width"]
    if job.image_size:
        size = max(1, job.image_size // (PIXELS_PER_LATENT if _is_latent(model) else 1))
    sides = tuple(size) if isinstance(size, list | tuple) else (size,) * (1 if "1D" in name else 2)
    if any(part in name for part in ("3D", "Temporal", "Motion")):
        return job.frames or DEFAULT_FRAMES, *sides
    if job.frames:
        raise UsageError(f"--frames is for video models, which {name} is not")
    return sides


def _packed_grid(grid: tuple[int, ...]) -> tuple[int, ...]:
    """A patch covers two latents each way."""
    return *grid[:-2], grid[-2] // 2, grid[-1] // 2


def _latent_shape(model: Any, grid: tuple[int, ...]) -> tuple[int, ...]:
    channels = _setting(model, "in_channels")
    if channels is None:
        raise cannot_make(model, "hidden_states", "the config has no in_channels")
    if _is_packed(model):
        return math.prod(_packed_grid(grid)), channels
    has_frames_first = "sample_frames" in model.config or "added_time_ids" in accepted_by(
        model.forward
    )
    return (grid[0], channels, *grid[1:]) if has_frames_first else (channels, *grid)


def _recipes(
    model: Any, grid: tuple[int, ...], batch: int, tokens: int
) -> dict[str, Callable[[], Any]]:
    """For each name that forward methods share, its value; None if this model has no use for it."""
    config, dtype = model.config, model.dtype
    looks_up_timesteps = (
        config.get("norm_type") == "ada_norm" or config.get("time_embedding_type") == "learned"
    )

    def sized(*shape: int | None) -> torch.Tensor | None:
        known = [side for side in shape if side is not None]
        return samples(dtype, batch, *known) if len(known) == len(shape) else None

    def ones(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.ones(batch, *shape, dtype=dtype, device="meta")

    def prompts() -> torch.Tensor | None:
        if (width := _setting(model, *_PROMPT_WIDTHS)) is None:
            return None
        copies = grid[0] if "motion_max_seq_length" in config else 1  # One for each frame.
        return samples(dtype, batch * copies, tokens, width)

    def positions(count: int) -> torch.Tensor:
        return torch.zeros(count, len(config.get("axes_dims_rope", "thw")), device="meta")

    def mask_if_needed(name: str) -> torch.Tensor | None:
        parameter = accepted_by(model.forward)[name]
        return ones(torch.long, tokens) if parameter.default is parameter.empty else None

    def labels() -> torch.Tensor | None:
        if config.get("class_embed_type") in ("projection", "simple_projection"):
            return sized(config["projection_class_embeddings_input_dim"])
        has_classes = _setting(model, "num_class_embeds", "class_embed_type")
        return (
            ones(torch.long) if has_classes or config.get("norm_type") == "ada_norm_zero" else None
        )

    def added_conditions() -> Inputs | None:
        if config.get("addition_embed_type") == "text_time":
            sizes = 6  # The original, the crop and the target. Only the total width matters.
            width = config["projection_class_embeddings_input_dim"]
            pooled = width - sizes * config["addition_time_embed_dim"]
            return {"text_embeds": sized(pooled), "time_ids": sized(sizes)}
        if config.get("norm_type") == "ada_norm_single":
            return {"resolution": sized(2), "aspect_ratio": sized(1)}
        if config.get("addition_embed_type") == "image":
            return {"image_embeds": sized(config["encoder_hid_dim"])}
        return None

    return {
        "timestep": lambda: ones(torch.long if looks_up_timesteps else dtype),
        "encoder_hidden_states": prompts,
        "text_embedding_mask": lambda: ones(torch.long, tokens),
        "encoder_hidden_states_t5": lambda: sized(
            config.get("text_len_t5"), config.get("cross_attention_dim_t5")
        ),
        "text_embedding_mask_t5": lambda: ones(torch.long, config["text_len_t5"]),
        "image_meta_size": lambda: sized(6),
        "style": lambda: ones(torch.long),
        "encoder_attention_mask": lambda: mask_if_needed("encoder_attention_mask"),
        "pooled_projections": lambda: sized(_setting(model, "pooled_projection_dim")),
        "guidance": lambda: sized() if config.get("guidance_embeds") else None,
        "timestep_cond": lambda: sized(config.get("time_cond_proj_dim")),
        "class_labels": labels,
        "added_cond_kwargs": added_conditions,
        "added_time_ids": lambda: sized(3),
        "img_ids": lambda: positions(math.prod(_packed_grid(grid))),
        "txt_ids": lambda: positions(tokens),
        "img_shapes": lambda: [[(1, *_packed_grid(grid)[-2:])]] * batch,
        "num_frames": lambda: grid[0] if len(grid) == 3 else None,
        "height": lambda: _packed_grid(grid)[-2],
        "width": lambda: _packed_grid(grid)[-1],
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), lambda: sized(2)),
    }
