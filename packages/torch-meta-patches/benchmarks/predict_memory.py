"""Print predicted and recorded GPU peaks: ``python predict_memory.py [RECORDING]``."""

import json
import sys
import warnings
from pathlib import Path

from cuda_cases import STEPS

import torch_meta_patches

RECORDING = Path(__file__).parent.parent / "tests" / "data" / "h200.json"


def predicted_peak(name: str) -> int:
    step = STEPS[name]
    model = step.build("meta")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch_meta_patches.AssumedValueWarning)
        with torch_meta_patches.measure(model) as measurement:
            step.run(model, "meta")
    return measurement.peak_bytes


def main() -> None:
    recording = json.loads(Path(sys.argv[1] if len(sys.argv) > 1 else RECORDING).read_text())
    print("| Step | Real (MiB) | Predicted (MiB) | Error |\n|---|--:|--:|--:|")
    for name, real in recording["peaks"].items():
        peak = predicted_peak(name)
        print(f"| {name} | {real / 2**20:.0f} | {peak / 2**20:.0f} | {peak / real - 1:+.1%} |")


if __name__ == "__main__":
    main()
