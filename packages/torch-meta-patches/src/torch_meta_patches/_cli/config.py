"""Reads a model's config, and builds the model on meta with no weights and no remote code."""

import json
import re
from pathlib import Path
from typing import Any

import torch

MAX_CONFIG_BYTES = 16 * 2**20
MAX_LAYERS = 2048
MAX_EXPERTS = 2**20
MAX_SIZE = 2**31
MAX_MODULES = 200_000

_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_EXPERT_COUNT = re.compile(r"(n|num)_(\w+_)?experts")
_WIDTH = re.compile(
    r"(hidden|intermediate|vocab|image|patch)_size|num_(attention|key_value)_heads|head_dim"
    r"|d_model|n_embd|n_head"
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Tried in turn for a config that names no architecture.
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


class UsageError(Exception):
    """Something that the user can put right; it is printed as one line."""


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def read_settings(model: str) -> dict[str, Any]:
    path = _locate(model)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is too large to be a config; name its config.json instead")
        settings = json.loads(raw)  # Given bytes, it detects a byte-order mark and UTF-16.
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold a JSON object, not a {type(settings).__name__}")
    _check_sizes(settings)
    return settings


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / "config.json").exists():
            raise UsageError(f"the folder {model} has no config.json")
        return path / "config.json"
    if path.exists():
        return path
    if path.suffix.lower() == ".json" or not _HUB_NAME.fullmatch(model):
        raise UsageError(f"no such file or folder: {model}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise UsageError(
            f"{model} is not a file or folder, and the hub gave no config.json for it "
            f"({summary_of(error)})"
        ) from error


def _check_sizes(settings: dict[str, Any]) -> None:
    """Before transformers sees them: it would loop over a billion layers."""
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_sizes(value)
            continue
        if _LAYER_COUNT.fullmatch(key):
            least, most = 0, MAX_LAYERS
        elif _EXPERT_COUNT.fullmatch(key):
            least, most = 0, MAX_EXPERTS
        elif _WIDTH.fullmatch(key):
            least, most = (0 if key == "intermediate_size" else 1), MAX_SIZE
        else:
            continue
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not least <= number <= most:
                raise UsageError(
                    f"{key} is {number}, which is absurd: it must be {least} to {most}"
                )


def build_model(settings: dict[str, Any], dtype: torch.dtype | None, attention: str | None) -> Any:
    import transformers

    model_type = settings.get("model_type")
    if model_type is None:
        raise UsageError('the config has no "model_type", so its architecture is unknown')
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remote = "; it needs remote code, which is never run" if "auto_map" in settings else ""
        version = transformers.__version__
        raise UsageError(f"unknown architecture {model_type!r} in transformers {version}{remote}")
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(_without_kernels(settings))
    except Exception as error:
        raise UsageError(f"the {model_type} config is invalid ({summary_of(error)})") from error
    model_class = _model_class(config)
    options = {"attn_implementation": attention} if attention else {}
    try:
        with torch.device("meta"), _counting_modules():
            model = model_class._from_config(
                config, dtype=dtype or config.dtype or torch.float32, **options
            )
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build {model_class.__name__} ({summary_of(error)})") from error
    return model.to("meta")  # The legacy torch.Tensor(n) ignores the device context.


def _without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """A config can name a kernel on the hub, which transformers would download and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not re.search("(attn|experts)_implementation", str(key)) or value in ("eager", "sdpa")
    }


def _counting_modules() -> Any:
    count = 0

    def on_new_module(*_: object) -> None:
        nonlocal count
        count += 1
        if count > MAX_MODULES:
            raise UsageError(f"the config's size is absurd: it has over {MAX_MODULES} modules")

    return torch.nn.modules.module.register_module_module_registration_hook(on_new_module)


def _model_class(config: Any) -> Any:
    import transformers

    if config.architectures:
        name = config.architectures[0]
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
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
    for mapping in (*heads, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"unknown architecture: transformers has no model for {config.model_type!r}")
