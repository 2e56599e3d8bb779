"""Runs and measures one step of a transformers model, and finds the largest batch that fits."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._lifecycle import enable, report
from .._measure.measurement import Measurement, measure
from .._measure.units import format_bytes
from .._shared.reporting import Entry
from .._values.assumptions import AssumedValueWarning
from .._values.patches import DEFAULT_MAX_KNOWN_ELEMENTS
from .config import UsageError, summary_of

MAX_TOTAL_TOKENS = 2**26
AUDIO_SAMPLES_PER_TOKEN = 320
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer | None]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "sgd": torch.optim.SGD,
    "none": lambda _: None,
}


@dataclass(frozen=True)
class Step:
    mode: str
    tokens: int
    new_tokens: int
    autocast: torch.dtype | None
    optimizer: str
    checkpointing: bool
    like: str
    strict: bool


@dataclass(frozen=True)
class Result:
    batch: int
    measurement: Measurement
    assumptions: list[Entry]


def run(model: Any, step: Step, batch: int) -> Result:
    name = type(model).__name__
    if step.mode == "generate" and not model.can_generate():
        raise UsageError(f"{name} cannot generate; use --mode inference or --mode train")
    # The masks must stay known, or a long batch would be measured along another path.
    limit = max(DEFAULT_MAX_KNOWN_ELEMENTS, 2 * batch * (step.tokens + step.new_tokens))
    patches = enable(like=step.like, strict=step.strict, max_known_elements=limit)
    with patches, warnings.catch_warnings():
        warnings.simplefilter("ignore", AssumedValueWarning)  # The output lists them.
        try:
            measurement = (_train if step.mode == "train" else _infer)(model, step, batch)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{name} failed in {step.mode} mode ({summary_of(error)})") from error
        assumptions = [entry for entry in report().applied if entry.detail.startswith("assumed")]
    return Result(batch, measurement, assumptions)


def _autocast(step: Step) -> torch.autocast:
    return torch.autocast("meta", step.autocast, enabled=step.autocast is not None)


def _infer(model: Any, step: Step, batch: int) -> Measurement:
    model.eval()
    with torch.no_grad(), measure(model) as measurement, _autocast(step):
        inputs = _inputs(model, step, batch)
        if step.mode == "generate":
            inputs.pop("decoder_input_ids", None)
            model.generate(**inputs, max_new_tokens=step.new_tokens, eos_token_id=None)
        else:
            model(**inputs, **_without_cache(model))
    return measurement


def _train(model: Any, step: Step, batch: int) -> Measurement:
    model.train()
    if step.checkpointing:
        model.gradient_checkpointing_enable()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = OPTIMIZERS[step.optimizer](trained)
    if optimizer is not None:  # Every step but the first starts with the optimizer's state.
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()
    model.zero_grad()
    with measure(model) as measurement:
        with _autocast(step):
            loss = _loss(model, _inputs(model, step, batch) | _without_cache(model))
        loss.backward()
        if optimizer is not None:
            optimizer.step()
    return measurement


def _without_cache(model: Any) -> dict[str, Any]:
    accepted = _accepted(model)
    has_cache = "use_cache" in accepted or {"past_key_values", "kwargs"} <= accepted.keys()
    return {"use_cache": False} if has_cache else {}


def _accepted(model: Any) -> Any:
    return inspect.signature(model.forward).parameters


def _loss(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """A language model's own loss; for other heads, whose labels are small, a mean."""
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if tokens is not None and "labels" in _accepted(model) and model.get_output_embeddings():
        return model(**inputs, labels=tokens).loss
    outputs = model(**inputs).values()
    return next(o for o in outputs if torch.is_tensor(o) and o.requires_grad).float().mean()


def _inputs(model: Any, step: Step, batch: int) -> dict[str, Any]:
    """The model's main input, and whatever else its forward cannot do without."""
    config, accepted = model.config, _accepted(model)
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if "return_loss" in accepted:  # Contrastive models compare two kinds of input.
        names += [name for name in ("input_ids", "pixel_values") if name in accepted]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    inputs = {}
    for name in names:
        if name.endswith("input_ids"):
            inputs[name] = torch.full((batch, step.tokens), _ordinary_token(config), device="meta")
        else:
            shape = _sample_shape(name, config, step.tokens)
            inputs[name] = torch.empty(batch, *shape, dtype=model.dtype, device="meta")
    if "input_ids" in inputs and "attention_mask" in accepted:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


def _ordinary_token(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", 2) // 3


def _sample_shape(name: str, config: Any, tokens: int) -> tuple[int, ...]:
    if name == "pixel_values":
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        size = getattr(vision, "image_size", None) or 224
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        sides = size if isinstance(size, list | tuple) else (size, size)
        return (*frames, getattr(vision, "num_channels", 3), *sides)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * getattr(config, "max_source_positions", tokens)
    if name == "input_values":
        return (tokens * AUDIO_SAMPLES_PER_TOKEN,)
    raise UsageError(f"cannot make up the input {name!r}; call measure() from Python with your own")


def largest_batch(model: Any, step: Step, budget: int) -> Result:
    """Memory grows almost linearly with the batch, so interpolating takes only a few runs."""
    fits = run(model, step, 1)
    if (least := fits.measurement.peak_bytes) > budget:
        raise UsageError(
            f"nothing fits in {format_bytes(budget)}: a batch of 1 needs {format_bytes(least)}"
        )
    most = MAX_TOTAL_TOKENS // step.tokens
    too_big, latest, guess = most + 1, fits, 2
    while too_big - fits.batch > 1:
        previous, latest = latest, run(model, step, min(max(guess, fits.batch + 1), too_big - 1))
        peak = latest.measurement.peak_bytes
        if peak <= budget:
            fits = latest
        else:
            too_big = latest.batch
        slope = (peak - previous.measurement.peak_bytes) / (latest.batch - previous.batch)
        guess = latest.batch + int((budget - peak) // slope) if slope > 0 else 8 * latest.batch
        guess = min(guess, 64 * latest.batch)
        if too_big <= most and not fits.batch <= guess <= too_big:
            guess = (fits.batch + too_big) // 2
    if fits.batch == most:
        raise UsageError(f"{format_bytes(budget)} is absurdly large: a batch of {most} still fits")
    return fits
