"""Finds the keys of a config that its architecture never reads.

transformers keeps any key as an attribute, so a misspelt size silently gives the default model.
"""

import functools
import inspect
import re
import sys
from typing import Any

from .config_file import Settings

# They describe the file, or are read by code that all architectures share.
_GENERAL = re.compile(
    r"_.*|.*_token_(id|index)|auto_map|transformers_version|task_specific_params|use_cache"
    r"|gradient_checkpointing|tokenizer_class|num_labels|tie_word_embeddings|is_encoder_decoder"
    r"|rope_(theta|scaling|parameters)|sliding_window|layer_types|cache_implementation|expert_dtype"
)


def unknown_keys(settings: Settings, config: Any, model: Any) -> list[str]:
    users = [module for module in model.modules() if getattr(module, "config", None) is config]
    read = _names_read_by({owner for user in users or [model] for owner in type(user).__mro__})
    declared = set(config.attribute_map) | _names_read_by(set(type(config).__mro__))
    for owner in type(config).__mro__:
        declared |= {*vars(owner), *inspect.get_annotations(owner)}
    declared |= inspect.signature(type(config).__init__).parameters.keys()
    unknown = []
    for key, value in settings.items():
        kept = vars(config).get(key)
        if isinstance(value, dict) and hasattr(kept, "attribute_map"):
            unknown += [f"{key}.{inner}" for inner in unknown_keys(value, kept, model)]
        elif key in vars(config) and not (
            key in declared or key in read or _GENERAL.fullmatch(key)
        ):
            unknown.append(key)
    return unknown


def overridden_keys(settings: Settings, config: Any) -> list[str]:
    """Of two names for one setting that the file gives different values, the one that lost."""
    lost = []
    for alias, name in (config.attribute_map | {"torch_dtype": "dtype"}).items():
        given = {key: settings[key] for key in (alias, name) if settings.get(key) is not None}
        if len(given) == 2 and given[alias] != given[name]:
            kept = str(getattr(config, name, None)).removeprefix("torch.")
            lost += [f"{key} of {value}" for key, value in given.items() if str(value) != kept]
    for key, value in settings.items():
        if isinstance(value, dict) and hasattr(inner := vars(config).get(key), "attribute_map"):
            lost += [f"{key}.{each}" for each in overridden_keys(value, inner)]
    return lost


def _names_read_by(classes: set[type]) -> set[str]:
    files = {owner.__module__ for owner in classes}
    return set().union(
        *(_names_in(file) for file in files if file.startswith("transformers.models."))
    )


@functools.cache
def _names_in(module: str) -> set[str]:
    """What follows ``config.``, or is quoted as for ``getattr``. A config sets its own on self."""
    owner = "(?:config|self)" if ".configuration_" in module else "config"
    source = inspect.getsource(sys.modules[module])
    return {a or b for a, b in re.findall(rf"""{owner}\.(\w+)|["'](\w+)["'](?!: )""", source)}
