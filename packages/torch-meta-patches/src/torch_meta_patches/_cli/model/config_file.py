"""Finds and reads a config.json."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import UsageError, require_extra, summary_of

MAX_CONFIG_BYTES = 16 * 2**20
MAX_LAYERS = 2048
MAX_EXPERTS = 2**20
MAX_SIZE = 2**31

Settings = dict[str, Any]

_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_EXPERT_COUNT = re.compile(r"(n|num)_(\w+_)?experts")
_WIDTH = re.compile(r"(hidden|vocab)_size|num_attention_heads|d_model|n_embd|n_head")
# Some architectures write 0 for a part that they lack.
_OPTIONAL_WIDTH = re.compile(r"(intermediate|image|patch)_size|num_key_value_heads|head_dim")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_PIPELINE_ADVICE = "for a diffusers pipeline, name a part such as {0}/unet or {0}/transformer"


def read_settings(model: str) -> Settings:
    path = _locate(model)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is too large to be a config; name its config.json instead")
        # Given bytes, it detects a byte-order mark and UTF-16.
        settings = json.loads(raw, object_pairs_hook=_without_conflicts)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold a JSON object, not a {type(settings).__name__}")
    _check_sizes(settings)
    return settings


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Settings:
    settings: Settings = {}
    for key, value in pairs:
        if key in settings and settings[key] != value:
            raise UsageError(f"the config gives {key} twice, as {settings[key]!r} and {value!r}")
        settings[key] = value
    return settings


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if (path / "config.json").exists():
            return path / "config.json"
        is_pipeline = (path / "model_index.json").exists()
        advice = f"; {_PIPELINE_ADVICE.format(path)}" if is_pipeline else ""
        raise UsageError(f"the folder {model} has no config.json{advice}")
    if path.exists():
        return path
    if path.suffix.lower() == ".json" or not _HUB_NAME.fullmatch(model):
        raise UsageError(f"no such file or folder: {model}")
    return _download(model)


def _download(model: str) -> Path:
    require_extra("huggingface_hub", "transformers")
    from huggingface_hub import errors, hf_hub_download

    parts = model.split("/")
    repository, subfolder = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        return Path(hf_hub_download(repository, "config.json", subfolder=subfolder or None))
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{repository} is gated: ask for access on its page on the hub, then log in with "
            "`hf auth login` or set HF_TOKEN. Or name a copy of its config.json"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        advice = _PIPELINE_ADVICE.format(repository)
        raise UsageError(f"{model} on the hub has no config.json; {advice}") from error
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise UsageError(
            f"{model} is not a file or folder, and the hub gave no config.json for it "
            f"({summary_of(error)})"
        ) from error


def _check_sizes(settings: Settings) -> None:
    """Before a library sees them: it would loop over a billion layers."""
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_sizes(value)
            continue
        if _LAYER_COUNT.fullmatch(key):
            least, most = 0, MAX_LAYERS
        elif _EXPERT_COUNT.fullmatch(key):
            least, most = 0, MAX_EXPERTS
        elif _WIDTH.fullmatch(key):
            least, most = 1, MAX_SIZE
        elif _OPTIONAL_WIDTH.fullmatch(key):
            least, most = 0, MAX_SIZE
        else:
            continue
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not least <= number <= most:
                raise UsageError(
                    f"{key} is {number}, which is absurd: it must be {least} to {most}"
                )
