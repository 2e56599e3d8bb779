"""Time ``torch-meta`` on DeepSeek-V3 at several depths, each in a new process, imports included."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

FULL_DEPTH = 61
PUBLISHED_PARAMETERS = 671e9
RUNS = [("inference", 61), ("train", 61), ("train", 122), ("train", 183)]


def run(mode: str, layers: int) -> tuple[dict, float, int]:
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.DeepseekV3Config(num_hidden_layers=layers, dtype="bfloat16")
        config.to_json_file(Path(folder) / "config.json")
        options = ["--mode", mode, "--tokens", "4096", "--json"]
        command = [sys.executable, "-m", "torch_meta_patches", folder, *options]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        return json.loads(output), time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    print("| Step | Layers | Seconds | Process (GiB) | TFLOP | Predicted peak (GiB) |")
    print("|---|--:|--:|--:|--:|--:|")
    for mode, layers in RUNS:
        facts, seconds, resident = run(mode, layers)
        if layers == FULL_DEPTH:
            assert abs(facts["parameters"] / PUBLISHED_PARAMETERS - 1) < 0.001
        cells = f"{seconds:.1f} | {resident / 2**30:.2f} | {facts['flops'] / 1e12:.0f}"
        print(f"| {mode} | {layers} | {cells} | {facts['peak_bytes'] / 2**30:.0f} |", flush=True)


if __name__ == "__main__":
    main()
