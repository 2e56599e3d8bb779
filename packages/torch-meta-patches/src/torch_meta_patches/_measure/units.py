"""Sizes as people read and write them."""

import re

_BYTE_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for infix, base in (("", 1000), ("i", 1024))
    for power, prefix in enumerate("kmgtp", start=1)
}


def _scaled(value: int, base: int, prefixes: tuple[str, ...], unit: str) -> str:
    power = max(power for power in range(len(prefixes)) if power == 0 or value >= base**power)
    return f"{value / base**power:.2f} {prefixes[power]}{unit}" if power else f"{value} {unit}"


def format_bytes(size: int) -> str:
    return _scaled(size, 1024, ("", "Ki", "Mi", "Gi", "Ti", "Pi"), "B")


def format_flops(count: int) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T", "P", "E"), "FLOP")


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    if not match or match[2] not in _BYTE_UNITS:
        raise ValueError(f"{text!r} is not a size such as 80GiB, 24GB or 512MiB")
    return int(float(match[1]) * _BYTE_UNITS[match[2]])
