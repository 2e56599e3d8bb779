"""Calls ``torch-meta`` in this process."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from torch_meta_patches._cli.main import main


class RefusedError(Exception):
    """Its message is what the command printed."""


def flags(options: dict) -> list[str]:
    words = []
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def answer(config: dict, *options: str) -> dict:
    output, errors = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            status = main([folder, *options, "--json"])
    if status != 0:
        raise RefusedError(errors.getvalue())
    return json.loads(output.getvalue())
