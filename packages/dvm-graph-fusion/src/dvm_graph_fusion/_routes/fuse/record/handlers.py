"""Whether the user's code could catch an op's error, which a replay would raise past it."""

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FrameType

from .line_names import MAX_CODES, instructions

# No op raises these for some values and not for others.
_UNRELATED = {"TypeError", "KeyError", "AttributeError", "ImportError", "StopIteration"}
_UNRELATED |= {"NotImplementedError", "ModuleNotFoundError"}


def may_catch(frames: Iterable[FrameType]) -> bool:
    return any(f.f_code.co_exceptiontable and f.f_lasti in _caught(f.f_code) for f in frames)


@functools.lru_cache(MAX_CODES)
def _caught(code: CodeType) -> set[int]:
    """The offsets that are inside a ``try`` with an ``except``."""
    steps = instructions(code)
    following = {
        step.offset: steps[n + 1 :] for n, step in enumerate(steps) if step.op == "PUSH_EXC_INFO"
    }
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler = {at: entry.target for entry in entries for at in range(entry.start, entry.end, 2)}
    matched = [steps[n - 1] for n, step in enumerate(steps) if step.op == "CHECK_EXC_MATCH"]
    is_related = any(step.value not in _UNRELATED for step in matched)

    def catches(target: int | None) -> bool:
        while target is not None:
            ops = (step.op for step in following.get(target, ()))
            first = next((op for op in ops if not op.startswith(("LOAD_", "BUILD_TUPLE"))), None)
            if first == "POP_TOP" or (first == "CHECK_EXC_MATCH" and is_related):
                return True
            target = handler.get(target)
        return False

    catching = set(filter(catches, set(handler.values())))
    return {at for at, target in handler.items() if target in catching}
