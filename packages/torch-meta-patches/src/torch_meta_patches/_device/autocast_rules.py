"""Which ops autocast covers on CUDA and on the CPU, and how it casts for each.

The dispatcher tells us which ops are covered but not how, so the rules are listed here. Most
covered ops run in fp32, which is therefore the default. The tests check every op against the
installed torch.
"""

import enum
import functools

from .._compat import aten_op_names, has_kernel


class Rule(enum.Enum):
    LOWER = "cast the inputs to the autocast dtype"
    FP16 = "cast the inputs to fp16, whatever the autocast dtype"
    FP32 = "cast the inputs to fp32"
    FP32_RESULT = "ask for an fp32 result, unless the caller named a dtype"
    WIDEST = "cast the inputs to the widest of their dtypes"
    REFUSED = "unsafe under autocast"


_LOWER_ON_BOTH = """
    _convolution addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d linalg_vecdot linear matmul mm prelu
    scaled_dot_product_attention
"""
_EXCEPTIONS = {
    "cuda": {
        Rule.LOWER: f"""{_LOWER_ON_BOTH}
            _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addmv
            addr chain_matmul convolution cudnn_convolution cudnn_convolution_transpose einsum
            gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell
        """,
        Rule.FP32_RESULT: """
            cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod softmax sum
        """,
        Rule.WIDEST: """
            addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
            vdot
        """,
        Rule.REFUSED: "binary_cross_entropy",
    },
    "cpu": {
        Rule.LOWER: f"""{_LOWER_ON_BOTH}
            _addmm_activation _native_multi_head_attention mkldnn_rnn_layer
        """,
        Rule.WIDEST: "cat index_copy stack",
    },
}
# Real devices autocast these through cuDNN's or oneDNN's op, which meta never reaches.
RECURRENT = {
    "cuda": ("lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input",
             "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"),
    "cpu": ("lstm.input",),
}  # fmt: skip


@functools.cache
def rules(like: str) -> dict[str, Rule]:
    """The rule for each covered op, by its dispatcher name."""
    listed = {name: rule for rule, names in _EXCEPTIONS[like].items() for name in names.split()}
    covered = {
        name: listed.get(name.removeprefix("aten::").partition(".")[0], Rule.FP32)
        for name in aten_op_names()
        if has_kernel(name, f"Autocast{like.upper()}") and name != "aten::_cudnn_rnn"
    }
    recurrent = Rule.FP16 if like == "cuda" else Rule.LOWER
    return covered | {f"aten::{name}": recurrent for name in RECURRENT[like]}
