"""The order of integer codes in a page, made for integer dot products without horizontal sums.

The codes are a matrix [depth][lanes], where depth is the axis that attention sums over: channels for keys (with
tokens across the lanes) and tokens for values (with channels across the lanes). Four consecutive depths make a
*quad*: one 32-bit word per lane, with a code in each byte. Narrow codes put several quads into the same words.

    8 bits  [depth / 4][lanes][4]
    4 bits  [depth / 8][lanes][4]       quad i of the group is in bits 4i to 4i + 3 of each byte
    2 bits  [depth / 16][lanes][4]      quad i is in bits 2i and 2i + 1
    3 bits  [depth / 32][3][lanes][4]   word w has quad 2w in bits 0-2 and quad 2w + 1 in bits 3-5. Bits 6-7 of word 0
                                        are the low bits of quad 6, those of word 1 the low bits of quad 7, and those
                                        of word 2 the high bits of quads 6 and 7.
    6 bits  [depth / 16][3][lanes][4]   word w has quad w in bits 0-5, and bits 2w and 2w + 1 of quad 3 in bits 6-7
    5 bits  [depth / 32][5][lanes][4]   word w has quad w in bits 0-4. Bits 5-7 of words 0, 1 and 2 are bits 0-2 of
                                        quads 5, 6 and 7. Bits 5-6 of words 3 and 4 are bits 3-4 of quads 5 and 6, and
                                        their bits 7 are bits 3 and 4 of quad 7.

With 3-bit and 5-bit keys, 16 channels may be left over. They make one last group of 32 lanes, in which quads 0-3 belong
to tokens 0-31 and quads 4-7 to tokens 32-63.
"""

import torch
from torch import Tensor

from kvpack.methods.pages import PAGE_TOKENS, Side

GROUP_DEPTH = {8: 4, 6: 16, 5: 32, 4: 8, 3: 32, 2: 16}


def pack_codes(codes: Tensor, bits: int, side: Side) -> Tensor:
    """uint8 [..., 64 tokens, width] -> uint8 [..., 8 * width * bits]"""
    matrix = codes.mT if side == "keys" else codes
    whole = matrix.shape[-2] // GROUP_DEPTH[bits] * GROUP_DEPTH[bits]
    parts = [matrix[..., :whole, :], torch.cat(matrix[..., whole:, :].chunk(2, -1), -2)]
    return torch.cat([_pack_groups(part, bits) for part in parts if part.numel()], -1)


def unpack_codes(packed: Tensor, bits: int, side: Side, width: int) -> Tensor:
    """The inverse of `pack_codes`."""
    depth, lanes = (width, PAGE_TOKENS) if side == "keys" else (PAGE_TOKENS, width)
    whole_bytes = depth // GROUP_DEPTH[bits] * GROUP_DEPTH[bits] * lanes * bits // 8
    parts = [_unpack_groups(packed[..., :whole_bytes], bits, lanes)] if whole_bytes else []
    if whole_bytes < packed.shape[-1]:
        parts.append(torch.cat(_unpack_groups(packed[..., whole_bytes:], bits, lanes // 2).chunk(2, -2), -1))
    matrix = torch.cat(parts, -2)
    return matrix.mT if side == "keys" else matrix


def _pack_groups(matrix: Tensor, bits: int) -> Tensor:
    quad = matrix.unflatten(-2, (-1, GROUP_DEPTH[bits] // 4, 4)).mT.unbind(-3)  # each [..., groups, lanes, 4]
    if bits == 3:
        spare = [quad[6] & 3, quad[7] & 3, quad[6] >> 2 | quad[7] >> 2 << 1]
        words = [quad[2 * w] | quad[2 * w + 1] << 3 | spare[w] << 6 for w in range(3)]
    elif bits == 5:
        spare = [quad[5 + w] & 7 for w in range(3)] + [quad[5 + w] >> 3 | (quad[7] >> 3 + w & 1) << 2 for w in range(2)]
        words = [quad[w] | spare[w] << 5 for w in range(5)]
    elif bits == 6:
        words = [quad[w] | (quad[3] >> 2 * w & 3) << 6 for w in range(3)]
    else:
        words = [torch.stack([code << bits * i for i, code in enumerate(quad)]).sum(0, dtype=torch.uint8)]
    return torch.stack(words, -3).flatten(-4)


def _unpack_groups(packed: Tensor, bits: int, lanes: int) -> Tensor:
    word = packed.unflatten(-1, (-1, GROUP_DEPTH[bits] * bits // 32, lanes, 4)).unbind(-3)
    if bits == 3:
        quads = [word[i // 2] >> 3 * (i % 2) & 7 for i in range(6)]
        quads += [word[i] >> 6 | (word[2] >> 6 + i & 1) << 2 for i in range(2)]
    elif bits == 5:
        high = [word[3] >> 5 & 3, word[4] >> 5 & 3, word[3] >> 7 | word[4] >> 7 << 1]
        quads = [word[w] & 31 for w in range(5)] + [word[w] >> 5 | high[w] << 3 for w in range(3)]
    elif bits == 6:
        quads = [word[w] & 63 for w in range(3)] + [word[0] >> 6 | word[1] >> 6 << 2 | word[2] >> 6 << 4]
    else:
        quads = [word[0] >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(quads, -3).mT.flatten(-4, -2)
