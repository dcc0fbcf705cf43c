"""What the leader tells a follower. A follower says only that it can join, as None, or why it ends, as a `Failure`."""

import msgspec

from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec


class Load(msgspec.Struct, tag=True):
    model: ModelSpec
    rank: int
    store_path: str


class Move(msgspec.Struct, tag=True):
    moves: list[tuple[int, int]]


class Pass(msgspec.Struct, tag=True):
    seqs: list[SequenceInput]


Order = Load | Move | Pass

encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # a span may hold ranges
decode = msgspec.msgpack.Decoder(Order).decode
