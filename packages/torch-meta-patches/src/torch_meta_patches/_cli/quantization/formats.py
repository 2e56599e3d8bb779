"""How many bytes each format stores for one matrix."""

from dataclasses import dataclass

WHOLE = 2**62
"""A block's side that spans the matrix."""


def _parts(size: int, part: int) -> int:
    return -(-size // part)


@dataclass(frozen=True)
class Format:
    """Narrow elements, with a scale, and perhaps a zero point, for each block of them."""

    bits: int
    block: tuple[int, int]
    """Outputs by inputs."""
    scale_bits: float
    zero_point_bits: int = 0
    has_group_index: bool = False
    """An int32 for each input says which group it is in."""
    blocks_cross_rows: bool = False
    fixed_bytes: int = 0

    def bytes_for(self, outputs: int, inputs: int) -> int:
        if self.blocks_cross_rows:
            blocks = _parts(outputs * inputs, self.block[1])
        else:
            blocks = _parts(outputs, self.block[0]) * _parts(inputs, self.block[1])
        bits = outputs * inputs * self.bits + blocks * (self.scale_bits + self.zero_point_bits)
        index = 4 * inputs if self.has_group_index else 0
        return _parts(int(bits), 8) + index + self.fixed_bytes


def grouped_integers(bits: int, group_size: int, has_group_index: bool) -> Format:
    """GPTQ and AWQ: an fp16 scale and a packed zero point for each group of inputs."""
    block = (1, WHOLE if group_size == -1 else group_size)
    return Format(bits, block, 16, zero_point_bits=bits, has_group_index=has_group_index)


def bitsandbytes_4bit(double_quantized: bool) -> Format:
    """An fp32 scale for 64 elements, or a byte with an fp32 scale for 256 of those; and tables."""
    if double_quantized:
        return Format(4, (1, 64), 8 + 32 / 256, blocks_cross_rows=True, fixed_bytes=4 * (16 + 256))
    return Format(4, (1, 64), 32, blocks_cross_rows=True, fixed_bytes=4 * 16)


BYTES_WITH_ROW_SCALES = Format(8, (1, WHOLE), 32)
MXFP4 = Format(4, (1, 32), 8)
