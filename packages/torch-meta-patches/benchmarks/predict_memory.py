"""Print the peaks that were recorded on a GPU beside those that are predicted."""

import json
import warnings
from pathlib import Path

from command import answer, flags
from cuda_cases import STEPS

import torch_meta_patches

DATA = Path(__file__).parent.parent / "tests" / "data"


def predicted_peak(name: str) -> int:
    step = STEPS[name]
    model = step.build("meta")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch_meta_patches.AssumedValueWarning)
        with torch_meta_patches.measure(model) as measurement:
            step.run(model, "meta")
    return measurement.peak_bytes


def recorded_commands(name: str) -> dict[str, dict]:
    return json.loads((DATA / f"commands_{name}.json").read_text())["steps"]


def commands_peak(step: dict) -> int:
    return answer(step["config"], *flags(step["options"]))["peak_bytes"]


def print_table(rows: list[tuple[str, int, int]]) -> None:
    print("\n| Step | Real (MiB) | Predicted (MiB) | Error |\n|---|--:|--:|--:|")
    for name, real, peak in rows:
        print(f"| {name} | {real / 2**20:.0f} | {peak / 2**20:.0f} | {peak / real - 1:+.1%} |")


def main() -> None:
    for recording in ("held_out", "seen"):
        steps = recorded_commands(recording).items()
        print_table([(name, step["peak_bytes"], commands_peak(step)) for name, step in steps])
    peaks = json.loads((DATA / "h200.json").read_text())["peaks"]
    print_table([(name, real, predicted_peak(name)) for name, real in peaks.items()])


if __name__ == "__main__":
    main()
