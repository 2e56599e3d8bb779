"""Waveforms and spectrograms."""

from typing import Any

import torch

from ..job import Job
from ..model.structure import setting
from .common import Maker, cannot_make, samples

# A token stands for 20 ms, which is 320 samples at 16 kHz, or two frames of a spectrogram.
SAMPLES_PER_TOKEN = 320
FRAMES_PER_TOKEN = 2
_FEATURE_WIDTHS = (
    "num_mel_bins",
    "input_feat_per_channel",
    "feature_projection_input_dim",
    "feature_size",
    "input_dim",
)


def waveform_makers(model: Any, _: Job) -> list[Maker]:
    config, dtype = model.config, model.dtype
    if (frames := getattr(config, "max_length", None)) and hasattr(config, "num_mel_bins"):
        return [
            lambda batch, _: {"input_values": samples(dtype, batch, frames, config.num_mel_bins)}
        ]

    def maker(*channels: int) -> Maker:
        return lambda batch, tokens: {
            "input_values": samples(dtype, batch, *channels, tokens * SAMPLES_PER_TOKEN)
        }

    return [maker(), maker(setting(config, "audio_channels") or 1)]


def feature_makers(model: Any, _: Job) -> list[Maker]:
    dtype, width = model.dtype, setting(model.config, *_FEATURE_WIDTHS)
    if width is None:
        raise cannot_make(model, "input_features", "the config does not give its width")
    window = setting(model.config, "max_source_positions")

    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    stacked = next(linears).in_features  # Some take several frames side by side.

    def frames_first(width: int) -> Maker:
        return lambda batch, tokens: {
            "input_features": samples(dtype, batch, FRAMES_PER_TOKEN * tokens, width)
        }

    def whole_window(batch: int, tokens: int) -> dict[str, Any]:
        frames = FRAMES_PER_TOKEN * (window or tokens)
        return {"input_features": samples(dtype, batch, width, frames)}

    return [whole_window, frames_first(width), frames_first(stacked)]
