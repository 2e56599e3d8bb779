"""How the command reads a config."""

import json

import huggingface_hub
import pytest
import transformers
from command import answer
from small_configs import LLAMA, LLAVA, has_note, refusal

from torch_meta_patches._cli.main import main


def unknown(config):
    notes = [note for note in answer(config, "--tokens", "4")["notes"] if "does not know" in note]
    return notes[0].partition("ignored: ")[2].split(", ") if notes else []


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (LLAMA | {"n_layer": 1, "Hidden_Size": 8}, ["n_layer", "Hidden_Size"]),
        (LLAMA | {"rope_theta": 1e4, "torch_dtype": "bfloat16", "_name_or_path": "x"}, []),
        (LLAVA | {"text_config": LLAMA | {"num_layers": 1}}, ["text_config.num_layers"]),
        (LLAVA | {"num_hidden_layers": 1}, ["num_hidden_layers"]),
        ({"model_type": "gpt2", "num_hidden_layers": 1, "ffn_dim": 8}, ["ffn_dim"]),
        (LLAMA | {"model_type": "qwen2", "head_dim": 16}, []),  # Only the model's code reads it.
        ({"_class_name": "DiTTransformer2DModel", "num_layers": 1, "depth": 2}, ["depth"]),
    ],
)
def test_keys_that_the_architecture_does_not_know_are_named(config, keys):
    assert unknown(config) == keys


def test_a_config_that_transformers_saved_has_no_unknown_keys():
    assert (
        unknown(json.loads(transformers.AutoConfig.for_model(**LLAVA).to_json_string(False))) == []
    )


@pytest.mark.parametrize(
    ("config", "options", "note"),
    [
        (LLAMA | {"torch_dtype": "float32"}, [], "overrides torch_dtype of float32"),
        ({"model_type": "gpt2", "n_layer": 2, "num_hidden_layers": 1}, [], "n_layer of 2"),
        (
            LLAVA | {"text_config": LLAMA | {"torch_dtype": "float32"}},
            [],
            "text_config.torch_dtype",
        ),
        (LLAMA | {"model_type": "qwen2", "architectures": "MistralModel"}, [], "not made for"),
        (LLAMA | {"gradient_checkpointing": True}, ["--mode", "train"], "are recomputed"),
        (
            {"model_type": "t5", "num_layers": 1},
            ["--dtype", "fp16"],
            "wo in float32, which adds 4.00",
        ),
    ],
)
def test_what_would_surprise_gets_a_note(config, options, note):
    assert has_note(answer(config, "--tokens", "4", *options), note)


def test_a_dtype_that_cannot_be_built_is_named_and_can_be_replaced():
    config = LLAMA | {"dtype": "fp8"}
    assert "dtype is 'fp8'" in refusal(config)
    assert answer(config, "--dtype", "fp16")["dtype"] == "float16"
    assert answer(LLAMA | {"dtype": "auto"})["dtype"] == "float32"


@pytest.mark.parametrize("setting", [{"attention_bias": "false"}, {"num_layers": 1.0}])
def test_a_diffusers_setting_of_the_wrong_type_is_named(setting):
    assert next(iter(setting)) in refusal({"_class_name": "DiTTransformer2DModel"} | setting)


def test_a_nested_dtype_counts():
    assert answer(LLAVA, "--tokens", "4")["dtype"] == "bfloat16"


@pytest.mark.slow
def test_a_width_of_zero_can_be_valid():
    """This architecture's head_dim is that of its rotary part, which it lacks."""
    config = transformers.AutoConfig.for_model("glm5_next_text").to_dict()
    assert config["head_dim"] == 0
    assert answer(config, "--tokens", "4")["flops"] > 0


def test_layer_drop_skips_nothing():
    config = {"model_type": "opt", "num_hidden_layers": 4}
    dropping, plain = (answer(config | {"layerdrop": p}, "--mode", "train") for p in (0.99, 0.0))
    assert (dropping["peak_bytes"], dropping["flops"]) == (plain["peak_bytes"], plain["flops"])
    assert has_note(dropping, "LayerDrop")


def test_a_gated_model_comes_with_advice(monkeypatch, capsys):
    class GatedError(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def download(*_, **__):
        raise GatedError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert main(["someone/model"]) == 2
    assert "hf auth login" in capsys.readouterr().err


def test_a_pipelines_folder_comes_with_advice(tmp_path, capsys):
    (tmp_path / "model_index.json").write_text("{}")
    assert main([str(tmp_path)]) == 2
    assert f"{tmp_path}/unet" in capsys.readouterr().err
