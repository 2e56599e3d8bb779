"""What test_opinfo.py and test_rules.py need to know of the shape, pooling and resizing ops."""

import torch
from rule_examples import COLUMNS, LABELS, ROWS, Operand

OPINFO_NAMES = """
arange new_full eye tril triu flip roll repeat take __getitem__
split split_with_sizes unsafe_split unsafe_chunk chunk tensor_split split_with_sizes_copy
unbind_copy view_copy alias_copy squeeze_copy unsqueeze_copy expand_copy permute_copy
transpose_copy t_copy nn.functional.pad nn.functional.pixel_shuffle nn.functional.pixel_unshuffle
nn.functional.avg_pool1d nn.functional.avg_pool2d nn.functional.adaptive_avg_pool1d
nn.functional.adaptive_avg_pool2d nn.functional.interpolate nn.functional.upsample_nearest
nn.functional.upsample_bilinear
""".split()  # noqa: SIM905
EXCEPTIONS = (
    "a range whose numbers are rounded",
    "a range of integers that is given by floats",
    "a repeat along too many dims",
    "an index that is a mask",
    "indices along dims that are apart in memory",
    "padding that may cut all of a dim away",
    "padding that is negative, or whose two sides may meet",
    "a window ",
    "adaptive windows that are not regular",
    "a scattered sum",
    "a channels-last image",
    "a size for which eager's kernels differ",
    "a linear interpolation ",
    "arithmetic in float8",
    "aten._adaptive_avg_pool3d",
    "aten.lift_fresh_copy.",
    # The backwards of indexed loads are scattered sums.
    "aten.put.",
    "aten.scatter_add.",
)

IMAGE, POOLED = Operand((2, 3, 6, 8)), Operand((2, 3, 3, 4))
WINDOWS = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 1], "ceil_mode": False}
MAX_WINDOWS = {**WINDOWS, "dilation": [1, 1]}
MEAN_WINDOWS = {**WINDOWS, "count_include_pad": True, "divisor_override": None}
RESIZING = {
    1: ("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_linear1d"),
    2: ("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d"),
    3: ("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
}

BY_OP = {
    "aten.eye.default": {"n": ROWS, "dtype": torch.float32},
    "aten.eye.m": {"n": ROWS, "m": COLUMNS, "dtype": torch.float32},
    "prims.iota.default": {"length": COLUMNS, "dtype": torch.int64, "requires_grad": False},
    "aten.roll.default": {"shifts": [3]},
    "aten.repeat.default": {"repeats": [2, 1, 3]},
    "aten.permute_copy.default": {"dims": [1, 0]},
    "aten.pixel_shuffle.default": {"self": Operand((2, 8, 3, 5)), "upscale_factor": 2},
    "aten.pixel_unshuffle.default": {"self": IMAGE, "downscale_factor": 2},
    "aten.take.default": {"index": LABELS},
    "aten._unsafe_index.Tensor": {"self": Operand((COLUMNS, COLUMNS)), "indices": [LABELS, LABELS]},
    "aten.avg_pool2d.default": {"self": IMAGE, **MEAN_WINDOWS},
    "aten.avg_pool2d_backward.default": {"grad_output": POOLED, "self": IMAGE, **MEAN_WINDOWS},
    "aten._adaptive_avg_pool2d.default": {"self": IMAGE, "output_size": [3, 4]},
    "aten._adaptive_avg_pool2d_backward.default": {"grad_output": POOLED, "self": IMAGE},
    "prims._low_memory_max_pool_with_offsets.default": {"self": IMAGE, **MAX_WINDOWS},
    "dvm.max_pool_backward.default": {
        "grad_output": POOLED,
        "offsets": POOLED._replace(dtype=torch.uint8, is_positive=True),
        "size": [7, 9],
        "is_channels_last": False,
        **MAX_WINDOWS,
        "padding": [0, 0],
    },
    "dvm.max_pool_with_offsets.default": {"self": IMAGE, **MAX_WINDOWS},
}
for rank, names in RESIZING.items():
    small, large, padded = (Operand((2, 3, *[size] * rank)) for size in (6, 12, 9))
    for name in names:
        BY_OP[f"aten.{name}.default"] = {
            "self": small,
            "output_size": [7] * rank,
            "align_corners": False,
        }
        BY_OP[f"aten.{name}_backward.default"] = {
            "grad_output": large,
            "output_size": [12] * rank,
            "input_size": list(small.shape),
            "align_corners": False,
        }
    for name in (f"reflection_pad{rank}d", f"replication_pad{rank}d"):
        BY_OP[f"aten.{name}.default"] = {"self": small, "padding": [1, 2] * rank}
        BY_OP[f"aten.{name}_backward.default"] = {
            "grad_output": padded,
            "self": small,
            "padding": [1, 2] * rank,
        }
