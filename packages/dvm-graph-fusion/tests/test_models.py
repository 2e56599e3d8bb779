"""Whole transformers against eager."""

import os
import subprocess
import sys

import pytest
import torch
import torch._inductor.config
import transformers
from support import DEVICES, ROUTES, compiled, fused_ops

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, num_key_value_heads=2, vocab_size=99, use_cache=False)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, **QUIET, vocab_size=99)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            n_embd=32, n_layer=2, n_head=4, vocab_size=99, use_cache=False,
            resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
        )
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            **SIZES, **QUIET, image_size=16, patch_size=4,
            problem_type="single_label_classification",
        )
    ),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _full_precision_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _no_padded_products():
    """On CUDA, Inductor pads a product if that is faster when timed, and may then fix a size."""
    with torch._inductor.config.patch(shape_padding=False):
        yield


def batch(name, rows, tokens, device):
    if name == "vit":
        inputs = {"pixel_values": torch.randn(rows, 3, 16, 16), "labels": torch.arange(rows) % 2}
    else:
        ids, mask = torch.randint(99, (rows, tokens)), torch.ones(rows, tokens, dtype=torch.long)
        mask[0, -2:] = 0
        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, -100),
        }
    return {key: value.to(device) for key, value in inputs.items()}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_forward_and_backward_match_eager(name, route, dynamic, device):
    model = MODELS[name]().to(device)

    def forward(**inputs):
        output = model(**inputs)
        return output.logits, output.loss

    def step(function, inputs):
        logits, loss = function(**inputs)
        return logits, loss, torch.autograd.grad(loss, list(model.parameters()))

    run = compiled(forward, route, dynamic=dynamic)
    inputs = batch(name, 6, 11, device)
    torch.testing.assert_close(step(run, inputs), step(forward, inputs))
    if dynamic:
        inputs = batch(name, 5, 14, device)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(step(run, inputs), step(forward, inputs))
    assert {"add", "sum"} <= fused_ops()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_generation_with_a_growing_cache(device):
    model = MODELS["llama"]().to(device).eval()
    prompt = torch.randint(99, (2, 5), device=device)
    options = {"max_new_tokens": 6, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options).logits
    model.forward = torch.compile(model.forward, backend="dvm")
    torch.testing.assert_close(model.generate(prompt, **options).logits, expected)
    assert {"cat", "silu", "rsqrt"} <= fused_ops()


NO_COMPILER = """
import shutil, torch, transformers
assert not any(map(shutil.which, ("c++", "g++", "gcc", "cc", "clang")))
name = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
ids = tokenizer("A compiler is not needed.", return_tensors="pt")
REDUCTIONS = {"sum", "mean", "amax", "all", "any", "var", "native_layer_norm", "_softmax", "cumsum"}

def is_counted(event):
    op = event.name.removeprefix("aten::")
    packet = getattr(torch.ops.aten, op, None) if op != event.name else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    tags = [tag for overload in overloads for tag in overload.tags]
    return op in REDUCTIONS or torch.Tag.pointwise in tags

def profiled(function):
    function(ids.input_ids, use_cache=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = function(ids.input_ids, use_cache=False).logits
    return logits, [event.name for event in profile.events() if is_counted(event)]

with torch.no_grad():
    expected, before = profiled(model)
    actual, after = profiled(torch.compile(model, backend="dvm"))
torch.testing.assert_close(actual, expected)
print(f"elementwise and reduction calls: {len(before)} in eager, {len(after)} with dvm: {after}")
assert len(before) > 50 and len(after) <= 0.1 * len(before)
"""


@pytest.mark.pretrained
def test_a_pretrained_model_runs_fused_with_no_compiler(tmp_path):
    environment = {**os.environ, "PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    environment.pop("CXX", None)
    subprocess.run([sys.executable, "-c", NO_COMPILER], env=environment, check=True)
