"""Which of PyTorch's op entries test_opinfo.py runs, and what it lets stay with ATen."""

import shape_op_examples
import write_op_examples

_FUNCTIONAL = """
relu relu6 gelu silu leaky_relu hardtanh elu celu selu softplus mish hardswish hardsigmoid
hardshrink softshrink tanhshrink softsign threshold logsigmoid prelu glu rrelu softmin normalize
mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
soft_margin_loss multilabel_soft_margin_loss kl_div poisson_nll_loss
hinge_embedding_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss nll_loss
cross_entropy batch_norm layer_norm rms_norm group_norm max_pool2d embedding
"""
_OTHERS = """
add sub rsub mul div true_divide floor_divide remainder fmod pow __rpow__ __rmod__ square eq ne lt
le gt ge maximum minimum fmax fmin clamp clamp_min clamp_max where masked_fill neg abs sign sgn
signbit copysign sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logit logaddexp
logaddexp2 xlogy special.xlog1py special.entr isfinite isinf isposinf isneginf isnan nan_to_num
tanh sigmoid erf erfc sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh sinc hypot angle
deg2rad rad2deg floor ceil trunc round frac heaviside lerp addcmul addcdiv logical_and logical_or
logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
bitwise_right_shift float double half bfloat16 char short int long bool clone sum nansum prod mean
count_nonzero logsumexp amax amin aminmax max min argmax argmin any all var var_mean std std_mean
norm linalg.vector_norm
softmax log_softmax _softmax_backward_data torch.ops.aten._safe_softmax.default
native_layer_norm native_dropout_backward cat stack constant_pad_nd slice_scatter mm bmm addmm
index_select gather index_copy index_put select_scatter
"""
NAMES = {
    *(f"nn.functional.{name}" for name in _FUNCTIONAL.split()),
    *_OTHERS.split(),
    *shape_op_examples.OPINFO_NAMES,
    *write_op_examples.OPINFO_NAMES,
}
OTHER_VARIANTS = ("complex", "nuc", "without_cudnn", "bicubic", "inter-area")

# Why a sample may stay with ATen: the start of the reason, or of the op's name.
# docs/testing.md explains each.
EXCEPTIONS = (
    "an empty tensor",
    "dtype ",
    "a number outside the range",
    "eager rounds the steps of a 16-bit rounded division",
    "decimals of a 16-bit value",
    "an integer power",
    "a weighted mean of one loss",
    "an angle in 16 bits",
    "an angle in a version of torch",
    "bounds that are out of order",
    "arithmetic on a bool",
    "an operand that is not a float",
    "padding that is negative",
    "a step other than 1",
    "a result that is not dense",
    "an alpha of zero",
    "a scaled 16-bit product",
    "its indices are used",
    "a window ",
    "an index into a single number",
    "several indices at once",
    "a write that adds",
    "a scatter of ",
    "its region would have no tensor input",
    "aten.embedding_renorm.",
    "aten.copy_.",
    "a size that depends on data",
    "a start that cannot be proved in range",
    *shape_op_examples.EXCEPTIONS,
    *write_op_examples.EXCEPTIONS,
)
EXCEPTIONS_IN_BACKWARDS = (
    "no fusible work follows the product",
    "aten.cumprod.",
    "aten.embedding_dense_backward.",
    "aten.index_add.",
    "aten.index_fill.",
    "aten.max_pool2d_with_indices_backward.",
    "aten._efficientzerotensor.",
)

# Tracing gives these ops of eager's other names.
TRACED_AS = {
    "aten.native_batch_norm.default": [
        "aten._native_batch_norm_legit.no_stats",
        "aten._native_batch_norm_legit_functional.default",
        "aten._native_batch_norm_legit_no_training.default",
    ],
    "aten.rrelu_with_noise.default": ["aten.rrelu_with_noise_functional.default"],
}
# The rules that no entry reaches on the CPU, by the start of their names, and why.
UNREACHED = {
    "aten._fused_rms_norm": "the entry for rms_norm reaches it on CUDA",
    "aten._scaled_dot_product": "it needs a mask that other ops make, as in test_decoding.py",
    "aten._weight_int8pack_mm.": "PyTorch has no entry for it, so test_decoding.py tries it",
    "aten.isfinite.": "only Ascend keeps it whole",
    "aten.matmul.": "only Ascend keeps it whole",
    "aten.scatter.value": "no sample writes just one element in each row",
    "aten.view.dtype": "no sample of view changes the dtype",
    "npu.": "torch_npu's ops",
    "prims.": "Inductor's ops",
    "dvm.": "our own ops, which a pass puts in the graph",
}
