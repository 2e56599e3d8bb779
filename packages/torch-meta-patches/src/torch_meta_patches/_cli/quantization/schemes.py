"""Reads a quantization_config: which format each weight gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import UsageError
from ..model.config_file import Settings
from ..model.instantiation import QUANTIZATION_KEYS
from . import formats
from .formats import WHOLE, Format

_ADVICE = "--quantize none goes on unquantised"


@dataclass(frozen=True)
class Rule:
    """Weights that any pattern matches get the format, or are left alone if it is None.

    A pattern is a run of a name's parts, with ``*`` for anything; or after ``re:``, a regular
    expression for its start; or a class, or one of the kinds in ``weights.py``.
    """

    patterns: list[str]
    format: Format | None


@dataclass(frozen=True)
class Scheme:
    name: str
    rules: list[Rule]
    """The first that matches a weight decides."""
    notes: list[str] = field(default_factory=list)


def _compressed_preset(**weights: Any) -> Settings:
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["<head>"]}


PRESETS: dict[str, Settings] = {
    "gptq": {"quant_method": "gptq", "bits": 4},
    "awq": {"quant_method": "awq"},
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "bnb-8bit": {"load_in_8bit": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": _compressed_preset(num_bits=4, type="float", strategy="tensor_group", group_size=16),
    "w4a16": _compressed_preset(num_bits=4, strategy="group", group_size=128),
    "w8a8": _compressed_preset(num_bits=8, strategy="channel"),
}


def find_configs(settings: Settings, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Each quantisation config, by the path of the config that holds it. The outermost wins."""
    for key in QUANTIZATION_KEYS:
        if config := settings.get(key):
            if isinstance(config, dict) and "expert_dtype" in settings:  # Some keep it outside.
                config = {"expert_dtype": settings["expert_dtype"]} | config
            return {path: config}
    found: dict[tuple[str, ...], Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            found |= find_configs(value, (*path, key))
    return found


def read_scheme(config: Any, dtype: torch.dtype) -> Scheme:
    if not isinstance(config, dict):
        raise UsageError(f"quantization_config must be a JSON object, not {config!r}; {_ADVICE}")
    method = config.get("quant_method")
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        method = "bitsandbytes"
    if method is None and "config_groups" in config:
        method = "compressed-tensors"
    if (reader := _READERS.get(str(method).lower().replace("_", "-"))) is None:
        named = repr(method) if method else f"with no quant_method (it has {', '.join(config)})"
        raise UsageError(
            f"unknown quantisation scheme {named}; the known ones are {', '.join(_READERS)}. "
            + _ADVICE
        )
    scheme = reader(config, dtype)
    return Scheme(f"{scheme.name}, dequantised,", []) if _flag(config, "dequantize") else scheme


def _invalid(key: str, value: object, expected: str) -> UsageError:
    return UsageError(f"the quantisation's {key} is {value!r}, but must be {expected}; {_ADVICE}")


def _bits(key: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= 16:
        raise _invalid(key, value, "a whole number from 1 to 16")
    return value


def _group_size(value: object) -> int:
    if type(value) is not int or not (value > 0 or value == -1):
        raise _invalid("group_size", value, "a positive whole number, or -1")
    return value


def _block(key: str, value: Any) -> tuple[int, int]:
    is_pair = isinstance(value, list) and len(value) == 2
    if not is_pair or not all(type(side) is int and side > 0 for side in value):
        raise _invalid(key, value, "two positive whole numbers")
    return value[0], value[1]


def _flag(config: Settings, key: str, default: bool = False) -> bool:
    value = config.get(key)
    if not isinstance(value, bool | None):
        raise _invalid(key, value, "true or false")
    return default if value is None else value


def _names(config: Settings, *keys: str) -> list[str]:
    names = []
    for key in keys:
        value = config.get(key) or []
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise _invalid(key, value, "a list of names")
        names += value
    return names


def _mapping(config: Settings, key: str) -> dict[str, Settings]:
    value = config.get(key) or {}
    if not isinstance(value, dict) or not all(isinstance(v, dict) for v in value.values()):
        raise _invalid(key, value, "an object of objects")
    return value


def _left_out(config: Settings, kinds: tuple[str, ...] = ("<head>", "<kept in fp32>")) -> Rule:
    return Rule([*kinds, *_names(config, "modules_to_not_convert", "ignored_layers")], None)


def _gptq(config: Settings, _: torch.dtype) -> Scheme:
    def format_of(options: Settings) -> Format:
        group_size = _group_size(options.get("group_size", 128))
        return formats.grouped_integers(_bits("bits", options.get("bits")), group_size, True)

    default = format_of(config)
    rules = [Rule(["<head>"], default)] if _flag(config, "lm_head") else []
    rules += [_left_out(config, ("<head>", "<outside the language model's blocks>"))]
    for pattern, changes in _mapping(config, "dynamic").items():
        chosen = None if pattern.startswith("-:") else format_of(config | changes)
        rules.append(Rule([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"], chosen))
    key = "modules_in_block_to_quantize"
    listed = [name for stage in config.get(key) or () for name in _names({key: stage}, key)]
    return Scheme(f"GPTQ {default.bits}-bit", [*rules, Rule(listed or ["Linear"], default)])


def _awq(config: Settings, _: torch.dtype) -> Scheme:
    bits = _bits("bits", config.get("bits", config.get("w_bit", 4)))
    group_size = _group_size(config.get("group_size", config.get("q_group_size", 128)))
    chosen = formats.grouped_integers(bits, group_size, has_group_index=False)
    return Scheme(f"AWQ {bits}-bit", [_left_out(config), Rule(["Linear"], chosen)])


def _bitsandbytes(config: Settings, _: torch.dtype) -> Scheme:
    four, eight = (
        _flag(config, f"load_in_{n}bit", _flag(config, f"_load_in_{n}bit")) for n in "48"
    )
    if four == eight:
        raise _invalid("load_in_4bit", four, "the opposite of load_in_8bit")
    if eight and _flag(config, "llm_int8_has_fp16_weight"):
        raise _invalid("llm_int8_has_fp16_weight", True, "false for the weights to be 8-bit")
    chosen = formats.BYTES_WITH_ROW_SCALES
    if four:
        chosen = formats.bitsandbytes_4bit(_flag(config, "bnb_4bit_use_double_quant"))
    key = "llm_int8_skip_modules"
    left_out = ["<kept in fp32>", *(["<head>"] if config.get(key) is None else _names(config, key))]
    return Scheme(
        f"bitsandbytes {chosen.bits}-bit", [Rule(left_out, None), Rule(["Linear"], chosen)]
    )


def _fp8(config: Settings, _: torch.dtype) -> Scheme:
    block = config.get("weight_block_size")
    sides = (WHOLE, WHOLE) if block is None else _block("weight_block_size", block)
    scale_bits = 8 if config.get("scale_fmt") == "ue8m0" else 32
    rules = [_left_out(config)]
    if (experts := config.get("expert_dtype", "fp8")) == "fp4":
        rules.append(Rule(["<experts>"], Format(4, (1, 32), scale_bits)))
    elif experts != "fp8":
        raise _invalid("expert_dtype", experts, '"fp8" or "fp4"')
    targets = ["Linear", *_names(config, "modules_to_convert")]
    return Scheme("FP8", [*rules, Rule(targets, Format(8, sides, scale_bits))])


def _fp8_by_row(config: Settings, _: torch.dtype) -> Scheme:
    return Scheme("FP8", [_left_out(config), Rule(["Linear"], formats.BYTES_WITH_ROW_SCALES)])


def _mxfp4(config: Settings, _: torch.dtype) -> Scheme:
    return Scheme("MXFP4", [_left_out(config), Rule(["<experts, or else linears>"], formats.MXFP4)])


def _compressed_format(weights: Any, layout: object, dtype: torch.dtype) -> Format | None:
    if weights is None or layout in ("dense", "fakequant"):
        return None
    if not isinstance(weights, dict):
        raise _invalid("weights", weights, "an object")
    bits, group_size = _bits("num_bits", weights.get("num_bits", 8)), weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group_size, "group")
    if strategy in ("group", "tensor_group"):
        block = (1, WHOLE if _group_size(group_size) == -1 else _group_size(group_size))
    elif strategy == "block":
        block = _block("block_structure", weights.get("block_structure"))
    elif strategy in ("tensor", "channel"):
        block = (WHOLE if strategy == "tensor" else 1, WHOLE)
    else:
        raise _invalid("strategy", strategy, "tensor, channel, group, tensor_group or block")
    if layout in ("int-quantized", "float-quantized", "naive-quantized"):
        bits = max(bits, 8)  # These give every element a byte.
    # NVFP4 and the MX formats keep each scale in a byte; the others use the model's dtype.
    has_byte_scales = (
        weights.get("type") == "float" and strategy.endswith("group") and block[1] <= 32
    )
    return Format(
        bits,
        block,
        scale_bits=8 if has_byte_scales else 8 * dtype.itemsize,
        zero_point_bits=0 if _flag(weights, "symmetric", True) else bits,
        has_group_index=weights.get("actorder") in ("group", True),
    )


def _compressed_tensors(config: Settings, dtype: torch.dtype) -> Scheme:
    sparsity = config.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        raise _invalid("sparsity_config", sparsity, "dense, since sparse formats are not known")
    config = config.get("quantization_config") or config  # Early files nest it once more.
    if "24" in str(config.get("format")):
        raise _invalid("format", config["format"], "dense, since sparse formats are not known")
    rules = []
    for group in _mapping(config, "config_groups").values():
        layout = group.get("format") or config.get("format")
        chosen = _compressed_format(group.get("weights"), layout, dtype)
        rules += [Rule([target], chosen) for target in _names(group, "targets")]
    rules.sort(key=lambda rule: rule.patterns[0][:1].isupper())  # A name outranks a class.
    notes = []
    if config.get("kv_cache_scheme"):
        notes.append("kv_cache_scheme is not applied: the KV cache has the model's dtype")
    return Scheme("compressed-tensors", [Rule(_names(config, "ignore"), None), *rules], notes)


_READERS: dict[str, Callable[[Settings, torch.dtype], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8_by_row,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
