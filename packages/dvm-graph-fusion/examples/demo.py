"""Runs a pretrained model on real text through eager, Inductor and dvm, each with empty caches."""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

TEXT = (
    "A compiler that makes people wait half a minute before the first result is a compiler that "
    "they turn off. This one writes no machine code at all. It describes each fused region as a "
    "few instructions over tiles, and an interpreter that was built ahead of time runs them. When "
    "the shape of the input changes, it only has to work out new tiles, which takes less than a"
)
BACKENDS = ("eager", "dvm", "inductor")
STEPS = 20


def load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def measure(options: argparse.Namespace) -> None:
    """Runs in a process of its own, so that no backend finds another's work done."""
    model, tokenizer = load(options.model)
    model.to(options.device)
    ids = tokenizer(options.text, return_tensors="pt").input_ids.to(options.device)

    def forward() -> torch.Tensor:
        return model(ids, use_cache=False).logits

    def timed(function: Any) -> float:
        start = time.perf_counter()
        function()
        if options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    run = forward
    if options.backend != "eager":
        forward()  # loads the libraries that every backend needs
        run = torch.compile(forward, backend=options.backend)
    first, step = timed(run), statistics.median(timed(run) for _ in range(STEPS))
    torch.save((first, step, run().cpu()), options.result)


def measure_apart(backend: str, folder: Path) -> Any:
    caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR")
    caches += ("CUDA_CACHE_PATH",)  # the driver's, which NVRTC uses too
    from huggingface_hub.constants import HF_HOME

    environment = {**os.environ, **dict.fromkeys(caches, str(folder)), "HF_HOME": HF_HOME}
    command = [sys.executable, *sys.argv, "--backend", backend, "--result", str(folder / "result")]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode == 0:
        return torch.load(folder / "result")
    if backend != "inductor":  # Inductor needs a C++ compiler or Triton, which dvm does not
        sys.exit(f"{backend} failed:\n{finished.stderr}")
    print(f"      Inductor cannot run here:\n{finished.stderr[-1000:]}")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--text", default=TEXT)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--backend", help=argparse.SUPPRESS)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.backend:
        measure(options)
        return
    if importlib.util.find_spec("transformers") is None:
        sys.exit("The demo needs transformers: pip install transformers")

    print(f"[1/4] Fetching {options.model}", flush=True)
    try:
        model, tokenizer = load(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {str(error).splitlines()[0]}")
    tokens = len(tokenizer(options.text).input_ids)
    limit = getattr(model.config, "max_position_embeddings", tokens)
    if not 0 < tokens <= limit:
        sys.exit(f"The text has {tokens} tokens; this model takes 1 to {limit}.")
    del model

    results = {}
    for number, backend in enumerate(BACKENDS, 2):
        print(f"[{number}/4] Running {backend} on {tokens} tokens, on {options.device}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if result := measure_apart(backend, Path(folder)):
                results[backend] = result

    expected = results["eager"][2]
    print(f"\n{'':10}{'first call':>12}{'step':>12}{'largest error':>16}  next token")
    for backend, (first, step, logits) in results.items():
        error, token = (logits - expected).abs().max(), tokenizer.decode(logits[0, -1].argmax())
        print(f"{backend:10}{first:10.2f} s{step * 1e3:9.1f} ms{error:16.1e}  {token!r}")
    for backend, (_, _, logits) in results.items():
        if not (logits - expected).abs().max() <= 1e-5 * expected.abs().max():
            sys.exit(f"\n{backend} disagrees with eager.")
    print("\nThe outputs agree.")


if __name__ == "__main__":
    main()
