"""Packs bfloat16 weights into 12 bits without loss, since a matmul of few rows is bound by memory.

A weight's high byte is its sign and the top of its exponent, and a block of weights uses few of them. A packed
block has a palette of 16 high bytes, then for each two steps their low bytes and 4-bit palette indices. The rare
block with more high bytes stays whole, elsewhere, and its palette holds its address.
"""

import numpy as np

from outrider.devices.cpu.kernels.compiling import cached
from outrider.kernel_cache import cached_jit

PALETTE_BYTES = 16
STEP_PAIR_BYTES = 3 * 64
BLOCK_VALUES = 1024
BLOCK_BYTES = PALETTE_BYTES + 8 * STEP_PAIR_BYTES
ELSEWHERE = 0x7F  # as a palette's last byte; no finite weight below 2**127 has this high byte

# Byte interleaving works within 16-byte lanes. This is the weight of a step that each of its 64 bytes belongs to.
WEIGHT_OF_BYTE = np.array(
    [32 * half + 8 * lane + index for lane in range(4) for half in range(2) for index in range(8)]
)


@cached_jit
@cached
def compress(blocks: np.ndarray, out: np.ndarray) -> None:
    """uint16 [blocks, 1024] -> uint8 [blocks, BLOCK_BYTES]. It marks those that must go elsewhere."""
    index_of = np.empty(256, np.uint8)
    for block in range(len(blocks)):
        weights, packed = blocks[block], out[block]
        index_of[:] = 0
        for at in range(BLOCK_VALUES):
            index_of[weights[at] >> 8] = 1
        if index_of.sum() > PALETTE_BYTES or index_of[ELSEWHERE]:
            packed[PALETTE_BYTES - 1] = ELSEWHERE
            continue
        size = 0
        for high in range(256):
            if index_of[high]:
                packed[size], index_of[high] = high, size
                size += 1
        for pair in range(BLOCK_VALUES // 128):
            start = np.uint64(PALETTE_BYTES + pair * STEP_PAIR_BYTES)
            for byte in range(64):
                source = np.uint64(128 * pair + WEIGHT_OF_BYTE[byte])  # unsigned, so Numba checks for no negative index
                first, second = weights[source], weights[source + np.uint64(64)]
                packed[start + np.uint64(byte)] = index_of[first >> 8] | index_of[second >> 8] << 4
                packed[start + np.uint64(64 + byte)] = first
                packed[start + np.uint64(128 + byte)] = second
