"""What the driver tells the other ranks. They reply only with None when ready, or with a `Failure` as they exit."""

import msgspec

from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec


class Load(msgspec.Struct, tag=True):
    model: ModelSpec
    rank: int
    store_path: str


class Move(msgspec.Struct, tag=True):
    moves: list[tuple[int, int]]


class Forward(msgspec.Struct, tag=True):
    seqs: list[SequenceInput]


Command = Load | Move | Forward

encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # a `SequenceInput` may hold ranges
decode = msgspec.msgpack.Decoder(Command).decode
