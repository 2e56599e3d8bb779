"""The function that ``cpu_blocks.h`` calls for each block of a kernel."""

from typing import NamedTuple

from ...._compiler.bytecode import Mode
from .body import Body
from .columns import Columns
from .form import Form
from .rows import write_rows
from .short_rows import ShortRows, are_grouped


class Source(NamedTuple):
    name: str
    text: str
    features: str
    slots: int


def source_for(form: Form, name: str) -> Source:
    body = Body(form)
    if form.kernel.mode == Mode.COLUMN:
        Columns(body).write()
    elif are_grouped(body):
        ShortRows(body).write()
    else:
        write_rows(body)
    body.writer.do(f"ret {body.writer.load('i32', body.memory.missed)}")
    text = body.writer.text(f"i32 @{name}(i64 %kernel, i64 %block)")
    return Source(name, text, form.features, body.memory.slot_count)
