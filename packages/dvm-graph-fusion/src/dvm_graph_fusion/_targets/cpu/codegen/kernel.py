"""The function that ``cpu_blocks.h`` calls for each block of a kernel."""

from typing import NamedTuple

from ...._compiler.bytecode import Mode
from .body import Body
from .columns import Columns
from .form import Form
from .rows import write_rows
from .short_rows import ShortRows, are_grouped
from .writer import Writer


class Source(NamedTuple):
    name: str
    text: str
    features: str
    slots: int


def source_for(form: Form, name: str) -> Source:
    body = Body(form)
    _touch_constants(body.writer)
    if form.kernel.mode == Mode.COLUMN:
        Columns(body).write()
    elif are_grouped(body):
        ShortRows(body).write()
    else:
        write_rows(body)
    body.writer.do(f"ret {body.writer.load('i32', body.memory.missed)}")
    text = body.writer.text(f"i32 @{name}(i64 %kernel, i64 %block)")
    return Source(name, text, form.features, body.memory.slot_count)


def _touch_constants(writer: Writer) -> None:
    """Reads the page on which LLVM keeps them.

    A constant such as NaN may be read only under masks that are all off. That does not mark the
    page as used, and once Linux has cleared its mark, each such read is very slow on Intel.
    """
    vector = writer.constants("float", [1, 2, 3, 4])
    writer.do(f"store volatile {vector}, {writer.on_stack(vector.type)}")
