"""Time ``torch-meta`` on large models, each in a new process, imports included."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import timed

LLAMA_70B = {
    "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    "vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16",
}  # fmt: skip
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"
        ],
    },
}  # fmt: skip
# With the number of parameters that each was published with.
MODELS = {
    "Llama 3 70B": (LLAMA_70B, 70.6e9),
    "gpt-oss-120b": (GPT_OSS_120B, 116.8e9),
    "DeepSeek-V3": ({"model_type": "deepseek_v3", "dtype": "bfloat16"}, 671e9),
}
RUNS = [
    ("Llama 3 70B", "--mode train --tokens 2048 --fsdp 8"),
    ("Llama 3 70B", "--mode train --tokens 2048 --lora 16 --quantize bnb-4bit --checkpointing"),
    ("Llama 3 70B", "--mode train --tokens 2048 --checkpointing --fit 80GiB --search gpus"),
    ("Llama 3 70B", "--mode generate --new-tokens 10000 --tensor-parallel 4"),
    ("gpt-oss-120b", "--mode generate --new-tokens 10000"),
    ("DeepSeek-V3", "--mode train --tokens 4096"),
]


def run(config: dict, options: str) -> tuple[dict, int]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "torch_meta_patches", folder, *options.split(), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        return json.loads(output), usage.ru_maxrss * 1024


def main() -> None:
    print("| Model | Options | Seconds | Process (GiB) | GPUs | Predicted peak (GiB) |")
    print("|---|---|--:|--:|--:|--:|")
    for name, options in RUNS:
        config, published = MODELS[name]
        (facts, resident), seconds = timed(run, config, options)
        assert abs(facts["parameters"] / published - 1) < 0.005
        cells = f"{seconds:.0f} | {resident / 2**30:.2f} | {facts['gpus']}"
        print(f"| {name} | `{options}` | {cells} | {facts['peak_bytes'] / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
