"""What each line of a function names, read from its bytecode."""

import copy
import dis
import functools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Their arguments have flags in the low bits.
_NAME_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_SUPER_ATTR": 2, "LOAD_ATTR": sys.version_info >= (3, 12)}
_NAMED, _CONSTANT = frozenset(dis.hasname), frozenset(dis.hasconst)
_LOCAL = frozenset(op for op, name in enumerate(dis.opname) if "_FAST" in name)
_CACHE = dis.opmap["CACHE"]
_SIMPLIFIED = frozenset({"getattr", "hasattr", "id"})
_VALUE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
MAX_CODES = 4096


class Instruction(NamedTuple):
    offset: int
    line: int | None
    op: str
    value: Any


class Chain(NamedTuple):
    """A global or an imported module, and the attributes that are at once taken from it."""

    root: str
    attributes: tuple[str, ...]
    import_level: int | None = None


@dataclass
class Line:
    chains: list[Chain] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    """Of other objects. A string that could be one counts too."""
    stored: list[str] = field(default_factory=list)
    enclosed: list[str] = field(default_factory=list)
    has_id_as_key: bool = False


def instructions(code: CodeType) -> list[Instruction]:
    """Alike in each Python. ``dis`` takes ten times as long, which is most of a recording."""
    raw, found, high = code.co_code, [], 0
    variables = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    for start, end, line in code.co_lines():
        for offset in range(start, end, 2):
            if (op := raw[offset]) == _CACHE:
                continue
            argument, high = high | raw[offset + 1], 0
            name = dis.opname[op]
            if op == dis.EXTENDED_ARG:
                high = argument << 8
            elif op in _NAMED:
                value = code.co_names[argument >> _NAME_SHIFTS.get(name, 0)]
                found.append(Instruction(offset, line, name, value))
            elif op in _CONSTANT:
                found.append(Instruction(offset, line, name, code.co_consts[argument]))
            elif op in dis.hasfree:
                found.append(Instruction(offset, line, name, variables[argument]))
            elif op in _LOCAL:
                verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
                slots = (argument >> 4, argument & 15) if len(verbs) == 2 else (argument,)
                for verb, slot in zip(verbs, slots, strict=True):
                    found.append(Instruction(offset, line, f"{verb}_FAST", variables[slot]))
            else:
                name = "LOAD_CONST" if name == "LOAD_SMALL_INT" else name
                found.append(Instruction(offset, line, name, argument))
    return found


def lines_of(code: CodeType) -> dict[int | None, Line]:
    # Equal code objects may have other line numbers in some versions of Python.
    return _lines_of(code, code.co_linetable)


@functools.lru_cache(MAX_CODES)
def _lines_of(code: CodeType, line_table: bytes) -> dict[int | None, Line]:
    steps = instructions(code)
    if not _SIMPLIFIED.isdisjoint(code.co_names):
        steps = _simplified(steps, code.co_filename == copy.__file__)
    lines: dict[int | None, Line] = defaultdict(Line)
    imported = defaultdict(list)
    for position, step in enumerate(steps):
        if step.op == "IMPORT_NAME" and _is_local_import(steps, position):
            imported[steps[position + 1].value].append(step.value.partition(".")[0])

    chained_until = 0
    for position, (_, number, op, value) in enumerate(steps):
        if position < chained_until:
            continue
        if op in ("LOAD_GLOBAL", "LOAD_NAME") or (op == "LOAD_FAST" and value in imported):
            chained_until = position + 1
            while steps[chained_until].op in _ATTRIBUTE_LOADS:
                chained_until += 1
            names = tuple(step.value for step in steps[position + 1 : chained_until])
            if any("JUMP" in step.op for step in steps[max(0, position - 2) : position]):
                lines[number].attributes += names  # as in `(a if c else b).name`
            if op == "LOAD_FAST":
                lines[number].chains += [Chain(module, names, 0) for module in imported[value]]
            else:
                lines[number].chains.append(Chain(value, names))
        elif op == "IMPORT_NAME":
            level, wanted = steps[position - 2].value, steps[position - 1].value
            if wanted:
                lines[number].chains += [Chain(value, (name,), level) for name in wanted]
            elif not _is_local_import(steps, position):
                lines[number].chains.append(Chain(value.partition(".")[0], (), 0))
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            lines[number].chains.append(Chain(value, ()))
            lines[number].stored.append(value)
        elif op.endswith("_ATTR") or op in ("LOAD_METHOD", "IMPORT_FROM"):
            lines[number].attributes.append(value)
            if op.startswith(("STORE", "DELETE")):
                lines[number].stored.append(value)
        elif op == "LOAD_CONST":
            members = value if isinstance(value, tuple | frozenset) else (value,)
            lines[number].attributes += [text for text in members if isinstance(text, str)]
        elif op == "LOAD_DEREF":
            lines[number].enclosed.append(value)
        elif op == "STORE_DEREF":
            lines[number].stored.append(value)
        elif op == "ID_AS_KEY":
            lines[number].has_id_as_key = True
        elif op == "MATCH_CLASS":  # A pattern reads attributes by names that the class gives.
            lines[number].attributes.append("__dict__")
    return dict(lines)


@functools.lru_cache(MAX_CODES)
def attributes_of_free(code: CodeType, name: str) -> list[tuple[str, ...]] | None:
    """Those taken from a variable of its closure; or None, if that is used in any other way."""
    steps, found = instructions(code), []
    for position, step in enumerate(steps):
        if step.value == name and step.op.endswith(("_DEREF", "_CLOSURE", "_FAST")):
            end = _after_chain(steps, position)
            if step.op != "LOAD_DEREF" or end == position + 1:
                return None
            found.append(tuple(later.value for later in steps[position + 1 : end]))
    return found


def _simplified(steps: list[Instruction], ids_are_keys: bool) -> list[Instruction]:
    """``getattr(a.b, "c")`` computes no name, and is read as ``a.b.c``. Marks ids as keys."""
    steps = [step for step in steps if step.op != "PRECALL"]
    dropped = set()
    for position, step in enumerate(steps):
        if step.op != "LOAD_GLOBAL" or step.value not in _SIMPLIFIED:
            continue
        after = _after_chain(steps, position + 1)
        if after == position + 1:
            continue
        if step.value == "id":
            if ids_are_keys or (steps[after].op == "CALL" and _is_key(steps, position, after + 1)):
                steps[position] = step._replace(op="ID_AS_KEY")
        elif steps[after].op == "LOAD_CONST":
            call = _after_chain(steps, after + 1)  # past a default
            if steps[call].op == "CALL" and steps[call].value == 2 + (call > after + 1):
                steps[after] = steps[after]._replace(op="LOAD_ATTR")
                dropped.update([position, call] if call == after + 1 else [position])
    return [step for position, step in enumerate(steps) if position not in dropped]


def _after_chain(steps: list[Instruction], start: int) -> int:
    if steps[start].op not in _VALUE_LOADS:
        return start
    return next(n for n in range(start + 1, len(steps)) if steps[n].op not in _ATTRIBUTE_LOADS)


def _is_key(steps: list[Instruction], start: int, end: int) -> bool:
    """Whether what these instructions compute is at once used as a key."""
    if steps[end].op.endswith("_SUBSCR") or steps[_after_chain(steps, end)].op == "CONTAINS_OP":
        return True
    is_method = steps[start - 1].op in _ATTRIBUTE_LOADS and steps[start - 1].value in ("get", "add")
    return is_method and steps[end].op == "CALL"


def _is_local_import(steps: list[Instruction], position: int) -> bool:
    return steps[position + 1].op == "STORE_FAST" and not steps[position - 1].value
