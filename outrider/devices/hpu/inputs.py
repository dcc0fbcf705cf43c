"""The padded arrays of one forward pass. The host does all index arithmetic, and the card gets 32-bit results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider.devices.buckets import Piece, Shape, padded


class PassInputs(NamedTuple):
    tokens: np.ndarray  # [batch, tokens], as are the next three
    positions: np.ndarray
    addresses: np.ndarray  # of the cache slots to write
    outputs: np.ndarray  # where each token's hidden state goes
    blocks: np.ndarray  # [batch, context / block size]
    slot_positions: np.ndarray  # [batch, context]
    visible: np.ndarray  # bool [batch, tokens, context], before any sliding window


def pass_inputs(shape: Shape, pieces: Sequence[Piece], block_size: int, spare_block: int, spare_row: int) -> PassInputs:
    """Padding writes to the spare block and the spare row of hidden states, which no real token reads."""
    size, num_blocks = (shape.batch, shape.tokens), shape.context // block_size
    inputs = PassInputs(
        tokens=padded((piece.tokens for piece in pieces), size, 0, np.int32),
        positions=np.zeros(size, np.int32),
        addresses=np.full(size, spare_block * block_size, np.int32),
        outputs=np.full(size, spare_row, np.int32),
        blocks=padded((p.seq.blocks[:num_blocks] for p in pieces), (shape.batch, num_blocks), spare_block, np.int32),
        slot_positions=np.tile(np.arange(shape.context, dtype=np.int32), (shape.batch, 1)),
        visible=np.zeros((*size, shape.context), np.bool_),
    )
    for index, piece in enumerate(pieces):
        seq, slots, count = piece.seq, np.array(piece.slots), len(piece.indices)
        trunk, slot_positions = seq.num_slots - len(seq.tree), inputs.slot_positions[index]
        slot_positions[trunk : piece.slots.stop] = seq.tree_positions()[: max(0, piece.slots.stop - trunk)]
        inputs.positions[index, :count] = slot_positions[slots]
        inputs.addresses[index, :count] = inputs.blocks[index, slots // block_size] * block_size + slots % block_size
        for column, row in piece.logits_indices():
            inputs.outputs[index, column] = row
        for visible, slot in zip(inputs.visible[index], piece.slots, strict=False):
            while slot >= trunk:
                visible[slot], slot = True, seq.tree[slot - trunk]
            visible[: slot + 1] = True
    return inputs
