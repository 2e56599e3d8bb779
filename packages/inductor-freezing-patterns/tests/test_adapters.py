"""Pretrained models as a server uses them. They keep one layer, unless FULL_DEPTH=1 is set."""

import os

import pytest
import torch
from helpers import applied, bytes_in_use, declined

import inductor_freezing_patterns as ifp

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ["query", "value"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["q_proj", "v_proj"],
}
SHAPES = [(2, 16), (3, 24), (4, 9), (2, 40), (8, 12), (5, 33), (3, 64), (6, 20), (7, 7), (2, 100)]


def load(name):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    depth = {} if os.environ.get("FULL_DEPTH") else {"num_hidden_layers": 1}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **depth)
    model.config.use_cache = False
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=MODELS[name], init_lora_weights=False)
    return peft.get_peft_model(model, lora).eval()


def padded_batch(rows, length):
    lengths = torch.randint(length // 2, length, (rows, 1))
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1000, 20000, (rows, length)), "attention_mask": mask}


def save_new_adapter(model, folder):
    """Write an adapter with other values, leaving the model's own alone."""
    state = {
        key: torch.randn_like(value) * 0.05
        for key, value in model.state_dict().items()
        if "lora_" in key
    }
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_ten_shapes_hot_swaps_and_merges(name, tmp_path):
    model = load(name)
    from peft.utils.hotswap import hotswap_adapter

    compiled, batch = torch.compile(model), padded_batch(3, 24)

    def check(inputs):
        got = compiled(**inputs).last_hidden_state
        torch.testing.assert_close(got, model(**inputs).last_hidden_state, atol=1e-3, rtol=1e-3)
        return got

    with ifp.enable():
        check(padded_batch(*SHAPES[0]))
        first, first_reported = bytes_in_use("cpu"), ifp.report().bytes_held
        for shape in SHAPES[1:]:
            check(padded_batch(*shape))
        last, last_reported = bytes_in_use("cpu"), ifp.report().bytes_held
        graphs = applied("freezing")
        print(f"{name}: {graphs} graphs, MiB {first / 2**20:.1f} then {last / 2**20:.1f}")
        print(f"of which constants {first_reported / 2**20:.1f} then {last_reported / 2**20:.1f}")
        assert graphs > 1 and not declined("freezing a weight") and not applied("weight refresh")
        assert last <= 1.05 * first and last_reported <= 1.05 * first_reported

        results = [check(batch)]
        for safe_merge in (False, True, False):
            save_new_adapter(model, tmp_path)
            hotswap_adapter(model, str(tmp_path), adapter_name="default")
            results.append(check(batch))
            assert not torch.allclose(*results[-2:], atol=1e-2)
            model.merge_adapter(safe_merge=safe_merge)
            check(batch)
            model.unmerge_adapter()
            check(batch)
    # Merged, the model runs other code, which takes one more graph.
    assert applied("freezing") == graphs + 1
