"""Configs for the tests of the command."""

import pytest
from command import RefusedError, answer

HIDDEN, INNER, LAYERS, VOCABULARY = 256, 512, 2, 1000
LLAMA = {
    "model_type": "llama", "dtype": "bfloat16", "hidden_size": HIDDEN, "intermediate_size": INNER,
    "num_hidden_layers": LAYERS, "num_attention_heads": 8, "num_key_value_heads": 4,
    "vocab_size": VOCABULARY, "max_position_embeddings": 2**15,
}  # fmt: skip
MIXTRAL = LLAMA | {"model_type": "mixtral"}
VISION = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
LLAVA = {
    "model_type": "llava",
    "image_token_index": 999,
    "text_config": LLAMA,
    "vision_config": VISION | {"num_attention_heads": 4, "image_size": 56, "patch_size": 14},
}
# Outputs by inputs, for each linear layer of Llama's blocks.
MATRICES = LAYERS * [
    *[(HIDDEN, HIDDEN), (HIDDEN // 2, HIDDEN), (HIDDEN // 2, HIDDEN), (HIDDEN, HIDDEN)],
    *[(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)],
]
IN_BLOCKS = sum(outputs * inputs for outputs, inputs in MATRICES)
ELSEWHERE = 2 * VOCABULARY * HIDDEN + (2 * LAYERS + 1) * HIDDEN
ROTARY_BYTES = 2 * 4 * 16


def refusal(config, *options):
    with pytest.raises(RefusedError) as raised:
        answer(config, *options)
    return str(raised.value)


def has_note(facts, text):
    return any(text in note for note in facts["notes"])
