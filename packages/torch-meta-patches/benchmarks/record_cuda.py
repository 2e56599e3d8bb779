"""Record what a real GPU does in cuda_cases.py: ``python record_cuda.py > h200.json``."""

import json
import multiprocessing
import sys

import torch
import transformers
from cuda_cases import STEPS, attention_calls, dtype_calls, outcome


def real_peak(name: str) -> int:
    step = STEPS[name]
    torch.manual_seed(0)
    model = step.build("cuda")
    torch.cuda.reset_peak_memory_stats()
    step.run(model, "cuda")
    return torch.cuda.max_memory_allocated()


def real_choices() -> dict[str, object]:
    calls = attention_calls("cuda").values()
    backends = [torch._fused_sdp_choice(*inputs, **options) for inputs, options in calls]
    return {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "attention": "".join(map(str, backends)),  # One SDPBackend number for each call.
        "dtypes": {name: outcome(call) for name, call in dtype_calls("cuda").items()},
    }


def main() -> None:
    # Each step has a new process, so none inherits the workspaces of another.
    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        choices = pool.apply_async(real_choices)
        peaks = dict(zip(STEPS, pool.map(real_peak, STEPS, chunksize=1), strict=True))
        json.dump(choices.get() | {"peaks": peaks}, sys.stdout, indent=1)


if __name__ == "__main__":
    main()
