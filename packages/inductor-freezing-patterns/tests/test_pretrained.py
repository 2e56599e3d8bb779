"""Real weights. The transformers keep their first four layers, unless FULL_DEPTH=1 is set."""

import copy
import os

import pytest
import torch
from helpers import applied

import inductor_freezing_patterns as ifp

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

TEXT = (
    "The river had risen overnight, and by morning the lower road was closed. We took the long "
    "way round, over the hill and past the old mill, and reached the market shortly before noon."
)
MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", "fold_conv"),
    "google-bert/bert-base-uncased": ("AutoModel", "merge_linears"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", "merge_linears"),
}


def load(name):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, MODELS[name][0]).from_pretrained(name, dtype=torch.float32).eval()
    if "resnet" in name:
        return model, torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=112)
    model.config.use_cache = False
    if not os.environ.get("FULL_DEPTH"):
        del (model.encoder.layer if "bert" in name else model.model.layers)[4:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


def compiled_output(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True)(x)[0]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_float32_matches_eager(name, vector_kernels):
    model, x = load(name)
    with ifp.enable():
        torch.testing.assert_close(compiled_output(model, x), model(x)[0], atol=1e-3, rtol=1e-3)
    assert applied(MODELS[name][1]) >= 4


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_bfloat16_is_about_as_accurate_as_unfrozen_inductor(name, request):
    if "resnet" not in name or os.environ.get("FULL_DEPTH"):  # Its kernels are many.
        request.getfixturevalue("vector_kernels")
    model, x = load(name)
    model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)[0]
    unfrozen = (compiled_output(model, x) - exact).norm() / exact.norm()
    with ifp.enable():
        frozen = (compiled_output(model, x) - exact).norm() / exact.norm()
    print(f"{name}: frozen {frozen:.4f}, unfrozen {unfrozen:.4f}, ratio {frozen / unfrozen:.2f}")
    assert applied("freezing") == 1
    assert frozen <= 1.5 * unfrozen
