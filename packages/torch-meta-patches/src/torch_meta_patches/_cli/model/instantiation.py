"""Builds a transformers or diffusers model on meta, with no weights and no remote code."""

import copy
import inspect
import re
from typing import Any

import torch

from ..errors import UsageError, explained, require_extra, some_of
from ..job import Job
from .config_file import Settings
from .structure import configs_in, text_config
from .surprises import surprises
from .unknown_keys import overridden_keys, unknown_keys

MAX_MODULES = 200_000
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_NOT_TEXT = re.compile(r"true|false|null|-?\d[\d.e-]*", re.IGNORECASE)
_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Tried in turn for a config that names no architecture.
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


def build_model(settings: Settings, job: Job, default_dtype: torch.dtype, notes: list[str]) -> Any:
    is_diffusers = "_class_name" in settings and "model_type" not in settings
    build = _build_diffusers if is_diffusers else _build_transformers
    with _counting_modules():
        model, unknown = build(_plain(settings), job, default_dtype, notes)
    if unknown:
        name = type(model).__name__
        notes.append(f"{name} does not know these keys, which are ignored: {some_of(unknown, 20)}")
    return model.to("meta")  # The legacy torch.Tensor(n) ignores the device context.


def _build_transformers(
    settings: Settings, job: Job, default_dtype: torch.dtype, notes: list[str]
) -> tuple[Any, list[str]]:
    require_extra("transformers", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    model_type = settings.get("model_type")
    if model_type is None:
        raise UsageError('the config has no "model_type", so its architecture is unknown')
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remote = "; it needs remote code, which is never run" if "auto_map" in settings else ""
        version = transformers.__version__
        raise UsageError(f"unknown architecture {model_type!r} in transformers {version}{remote}")
    settings = _with_usable_dtypes(settings, job)
    with explained(f"the {model_type} config is invalid"):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    if job.mode == "train" and _turn_off_layer_drop(config):
        notes.append("LayerDrop skips layers at random; this is a step that skips none")
    if overridden := overridden_keys(settings, config):
        notes.append(f"another name for the same setting overrides {some_of(overridden)}")
    model_class = _model_class(config, notes)
    options = {"attn_implementation": job.attention} if job.attention else {}
    dtype = job.dtype or config.dtype or text_config(config).dtype or default_dtype
    with explained(f"cannot build {model_class.__name__}"), torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype, **options)
    unknown = unknown_keys(settings, config, model)
    generation = getattr(model, "generation_config", None)
    for key in unknown:
        if hasattr(generation, key):  # It would change how generate() searches, or when it stops.
            setattr(generation, key, None)
    notes += surprises(settings, model, job)
    return model, unknown


def _with_usable_dtypes(settings: Settings, job: Job) -> Settings:
    """Less "auto", and less a dtype that no model can be built in if ``--dtype`` replaces it."""
    usable = {}
    for key, value in settings.items():
        is_dtype = key in ("dtype", "torch_dtype") and isinstance(value, str)
        if is_dtype and getattr(torch, value, None) not in _WEIGHT_DTYPES:
            if job.dtype or value == "auto":
                continue
            raise UsageError(
                f"the config's {key} is {value!r}, but must be bfloat16, float16 or float32; "
                "correct it, or give --dtype"
            )
        is_nested = isinstance(value, dict) and ("model_type" in value or key == "text_config")
        usable[key] = _with_usable_dtypes(value, job) if is_nested else value
    return usable


def _build_diffusers(
    settings: Settings, job: Job, default_dtype: torch.dtype, _: list[str]
) -> tuple[Any, list[str]]:
    require_extra("diffusers", "diffusers")
    import diffusers

    diffusers.utils.logging.set_verbosity_error()
    name = str(settings["_class_name"])
    model_class = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise UsageError(
            f"{name!r} is not a model in diffusers {diffusers.__version__}; name the config.json "
            "in a pipeline's unet or transformer folder"
        )
    if job.attention:
        raise UsageError("--attention is for transformers models; diffusers always uses sdpa")
    known = inspect.signature(model_class.__init__).parameters
    given = {key: value for key, value in settings.items() if key in known}
    for key, value in given.items():  # diffusers checks no types, and "false" is true.
        if isinstance(value, str) and _NOT_TEXT.fullmatch(value.strip()):
            raise UsageError(f"the config's {key} is the text {value!r}: write it without quotes")
    odd = [
        key
        for key, value in given.items()
        if type(known[key].default) is int and not isinstance(value, int | list)
    ]
    hint = f", perhaps for want of a whole number in {some_of(odd)}" if odd else ""
    with explained(f"cannot build {name}{hint}"), torch.device("meta"):
        model = model_class.from_config(settings)
    unknown = [key for key in settings if key not in known and not key.startswith("_")]
    return model.to(job.dtype or default_dtype), unknown


def _plain(settings: Settings) -> Settings:
    """Less what we decide ourselves, and any kernel that would be fetched from the hub and run."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in (*QUANTIZATION_KEYS, "return_dict")
        and (not re.search("(attn|experts)_implementation", key) or value in ("eager", "sdpa"))
    }


def _turn_off_layer_drop(config: Any) -> bool:
    found = [
        (part, key)
        for part in configs_in(config)
        for key, value in vars(part).items()
        if re.search("layer_?drop$", key) and value
    ]
    for part, key in found:
        setattr(part, key, 0.0)
    return bool(found)


def _counting_modules() -> Any:
    count = 0

    def on_new_module(*_: object) -> None:
        nonlocal count
        count += 1
        if count > MAX_MODULES:
            raise UsageError(f"the config's size is absurd: it has over {MAX_MODULES} modules")

    return torch.nn.modules.module.register_module_module_registration_hook(on_new_module)


def _model_class(config: Any, notes: list[str]) -> Any:
    import transformers

    if config.architectures:
        names = config.architectures
        name = names[0] if isinstance(names, list) else names
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            if isinstance(found.config_class, type) and not isinstance(config, found.config_class):
                notes.append(
                    f'"architectures" names {name}, which is not made for the "model_type" '
                    f"{config.model_type}; remove it to measure a stock {config.model_type}"
                )
            return found
        raise UsageError(
            f"unknown architecture {name!r} in transformers {transformers.__version__}; remove "
            f'"architectures" from the config to measure a stock {config.model_type}'
        )
    heads = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    if config.is_encoder_decoder:
        heads = heads[1:]
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        heads = [transformers.MODEL_FOR_MASKED_LM_MAPPING]
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        heads = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for mapping in (*heads, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"unknown architecture: transformers has no model for {config.model_type!r}")
