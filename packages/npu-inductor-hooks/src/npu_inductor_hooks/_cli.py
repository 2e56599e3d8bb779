"""The ``npu-inductor-hooks`` command."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from ._doctor import Diagnosis, diagnose
from ._shared.reporting import format_table


def _as_text(diagnosis: Diagnosis) -> str:
    versions = [(name, version or "not installed") for name, version in diagnosis.versions.items()]
    sections = [
        format_table(("package", "version"), versions),
        f"NPUs: {'unknown' if diagnosis.devices is None else diagnosis.devices}",
        format_table(("hook", "state", "owner"), map(dataclasses.astuple, diagnosis.hooks)),
        *(f"Fault: {fault.problem}\n  To do: {fault.remedy}" for fault in diagnosis.faults),
    ]
    return "\n\n".join(sections if diagnosis.faults else [*sections, "No faults found."])


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if the doctor finds a fault."""
    parser = argparse.ArgumentParser(prog="npu-inductor-hooks")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
        "doctor", help="check torch, torch_npu, CANN, Triton and the hooks"
    )
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    as_json = parser.parse_args(arguments).json
    diagnosis = diagnose()
    print(json.dumps(dataclasses.asdict(diagnosis), indent=2) if as_json else _as_text(diagnosis))
    return 1 if diagnosis.faults else 0
