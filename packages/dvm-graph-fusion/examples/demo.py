"""A pretrained model writes text, eagerly and after dvm.fuse(model), each with empty caches."""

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

import dvm_graph_fusion as dvm

TEXT = "Explain in a few sentences why the sky is blue."
WAYS = {
    "eager": "eager, default cache",
    "static": "eager, static cache",
    "dvm": "dvm.fuse, static cache",
    "inductor": "Inductor, static cache",
}
LATER_REPLIES = 3


def load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Plain greedy decoding, whatever the model's authors chose.
    ends = model.generation_config.eos_token_id
    model.generation_config = transformers.GenerationConfig(do_sample=False, eos_token_id=ends)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def encode(tokenizer: Any, text: str) -> list[int]:
    """A chat model is asked the text; any other continues it."""
    if not tokenizer.chat_template:
        return tokenizer(text).input_ids
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


def measure(options: argparse.Namespace) -> None:
    """Runs in a process of its own, so that no backend finds another's work done."""
    model, tokenizer = load(options.model)
    model.to(options.device)
    ids = torch.tensor([encode(tokenizer, options.text)], device=options.device)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": options.tokens}
    if options.backend != "eager":
        settings["cache_implementation"] = "static"
    if options.backend == "static":
        settings["disable_compile"] = True
    replies = []

    def reply() -> float:
        start = time.perf_counter()
        replies.append(model.generate(ids, **settings)[0, ids.shape[1] :].tolist())
        return time.perf_counter() - start

    start = time.perf_counter()
    if options.backend == "dvm":
        dvm.fuse(model)
    elif options.backend == "inductor" and options.device == "cpu":
        model.compile()  # On a GPU, generate() compiles by itself.
    reply()
    first = time.perf_counter() - start
    token = statistics.median(reply() / len(replies[-1]) for _ in range(LATER_REPLIES))
    report = dvm.report()
    replayed = sum(part.replayed for part in report.callables)
    fused = f"dvm.fuse replayed {replayed} calls, with {len(report.regions)} fused regions."
    torch.save((first, token, replies, fused), options.result)


@torch.no_grad()
def agrees(model: Any, prompt: list[int], reply: list[int]) -> bool:
    """Rounding can break a tie either way, so eager must rate each token about best."""
    logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
    gaps = logits.amax(1) - logits[range(len(reply)), reply]
    return bool(gaps.max() <= 1e-4 * logits.abs().max())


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
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model"
    )
    parser.add_argument("--text", default=TEXT, help="the prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    parser.add_argument("--inductor", action="store_true", help="Inductor too: a minute or more")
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
    if options.tokens < 1:
        sys.exit("--tokens must be at least 1.")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")

    backends = [backend for backend in WAYS if backend != "inductor" or options.inductor]
    stages = len(backends) + 1
    print(f"[1/{stages}] Fetching {options.model}", flush=True)
    try:
        model, tokenizer = load(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {str(error).splitlines()[0]}")
    prompt = encode(tokenizer, options.text) if options.text else []
    limit = getattr(model.config, "max_position_embeddings", sys.maxsize) - options.tokens
    if not 0 < len(prompt) <= limit:
        sys.exit(
            f"The text has {len(prompt)} tokens; before a reply of {options.tokens}, "
            f"this model takes 1 to {max(limit, 0)}."
        )

    results = {}
    for number, backend in enumerate(backends, 2):
        print(f"[{number}/{stages}] Running {WAYS[backend]}, on {options.device}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if result := measure_apart(backend, Path(folder)):
                results[backend] = result

    written = tokenizer.decode(results["dvm"][2][-1], skip_special_tokens=True)
    print(f"\n> {options.text}\n{written}")
    print(f"\n{'':24}{'first reply':>12}{'a token, later':>17}{'speed vs eager':>17}")
    for backend, (first, token, *_) in results.items():
        speed = results["eager"][1] / token
        print(f"{WAYS[backend]:24}{first:10.2f} s{token * 1e3:14.1f} ms{speed:17.2f}")
    for backend, (_, _, replies, _) in results.items():
        if not all(agrees(model, prompt, list(reply)) for reply in set(map(tuple, replies))):
            sys.exit(f"\n{backend} disagrees with eager.")
    print(f"\n{results['dvm'][3]} The tokens agree, up to rounding.")


if __name__ == "__main__":
    main()
