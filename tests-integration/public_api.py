"""Describes each package's public API as lines of text. Run it to add to the pins in api/."""

import contextlib
import dataclasses
import inspect
import io
import pkgutil
import re
from importlib import metadata
from pathlib import Path

from installed import MODULES

PINS = Path(__file__).parent / "api"
IN_EVERY_PACKAGE = ("_options:Options", "_shared.life_cycle:Handle")
REPORT = ("_shared.reporting:Report", "_shared.reporting:Entry")
# Classes that users do not import, but whose objects they get or whose fields are the options.
INDIRECT = {
    "dvm-graph-fusion": (
        *("_report:Report", "_report:Calls", "_runtime.region:Region", "testing:check_region"),
        REPORT[1],
    ),
    "inductor-random-fusion": REPORT,
    "inductor-freezing-patterns": ("_report:Report", REPORT[1]),
    "torch-meta-patches": (
        *("_measure.memory:Memory", "_measure.communication:Collective"),
        *("_measure.measurement:Measurement", "_measure.measurement:ModuleCost"),
        *REPORT,
    ),
    "npu-inductor-hooks": REPORT,
}
SUBCOMMANDS = {"npu-inductor-hooks": ["doctor"]}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _lines(name, value, is_imported=True):
    if not callable(value):
        yield name if isinstance(value, property) else f"{name} = {value!r}"
    elif not inspect.isclass(value):
        yield f"{name}{_signature(value)}"
    elif issubclass(value, BaseException):
        yield f"{name}({value.__base__.__name__})"
    else:
        if is_imported:
            yield f"{name}{_signature(value)}"
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            if not hasattr(value, field.name):
                yield f"{name}.{field.name}"
        for member, found in inspect.getmembers(value):
            is_public = not member.startswith("_") or member in ("__enter__", "__exit__")
            if is_public and not (name == "Options" and callable(found)):
                yield from _lines(f"{name}.{member}", found)


def _flags(command):
    arguments, text = SUBCOMMANDS.get(command.name, []), io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        command.load()([*arguments, "--help"])
    for flag in re.findall(r"^  (--[\w-]+(?: \[?\{.*?\}\]?)?)", text.getvalue(), re.MULTILINE):
        yield " ".join(["$", command.name, *arguments, flag])


def describe(name):
    module, distribution = MODULES[name], metadata.distribution(name)
    lines = [line for public in module.__all__ for line in _lines(public, getattr(module, public))]
    for place in (*INDIRECT[name], *IN_EVERY_PACKAGE):
        found = pkgutil.resolve_name(f"{module.__name__}.{place}")
        lines += _lines(found.__name__, found, is_imported=False)
    for entry in distribution.entry_points:
        lines.append(f"entry point {entry.group}: {entry.name}")
        lines += _flags(entry) if entry.group == "console_scripts" else ()
    lines += [f"extra {extra}" for extra in distribution.metadata.get_all("Provides-Extra", ())]
    return sorted(lines)


def is_kept(pin, lines):
    """A function may gain parameters at its end, if they are optional."""
    start = re.escape(pin.removesuffix(")"))
    longer = re.compile(start + r"((?:, |(?<=\())(\*\*?\w*|\w+=[^,]+))+\)")
    return pin in lines or (pin.endswith(")") and any(map(longer.fullmatch, lines)))


def pinned(name):
    return set((PINS / f"{name}.txt").read_text().splitlines())


if __name__ == "__main__":
    for name in MODULES:
        lines = sorted(pinned(name).union(describe(name)))
        (PINS / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
