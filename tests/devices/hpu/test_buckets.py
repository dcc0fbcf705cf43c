"""The cutting of steps into fixed shapes, which the AI100 shares."""

from hypothesis import given
from hypothesis import strategies as st

from outrider.devices.buckets import Buckets, Shape
from outrider.devices.hpu.options import HpuOptions
from outrider.models.batch import SequenceInput

PAGED = HpuOptions(max_slots_per_pass=2048).shapes(max_requests=16, max_num_tokens=64, max_slots=1500)
SLOTTED = [Shape(1, 16, 1500, last_only=True), Shape(4, 1, 1500), Shape(4, 4, 1500)]


@st.composite
def seqs(draw):
    length = draw(st.integers(1, 64))
    logits_indices = sorted(draw(st.sets(st.integers(0, length - 1), max_size=5)))
    return SequenceInput([0] * length, draw(st.integers(0, 1500 - length)), [], logits_indices)


@given(st.sampled_from([PAGED, SLOTTED]), st.lists(seqs(), max_size=9))
def test_every_token_runs_once_in_order_in_a_shape_that_gives_its_logits(shapes, step):
    covered, outputs = {id(seq): [] for seq in step}, {}
    for shape, pieces in Buckets(shapes).passes(step):
        assert shape in shapes and len({id(piece.seq) for piece in pieces}) == len(pieces) <= shape.batch
        for piece in pieces:
            assert len(piece.indices) <= shape.tokens and piece.slots.stop <= shape.context
            covered[id(piece.seq)] += piece.indices
            for index, row in piece.logits_indices():
                assert not shape.last_only or index == len(piece.indices) - 1
                outputs[row] = id(piece.seq), piece.indices[index]
    assert covered == {id(seq): list(range(len(seq.tokens))) for seq in step}
    assert outputs == dict(enumerate((id(seq), index) for seq in step for index in seq.logits_indices))


def shapes_for(shapes, *sizes):
    step = [SequenceInput([0] * length, first_slot, [], [length - 1]) for length, first_slot in sizes]
    return [shape[:3] for shape, _ in Buckets(shapes).passes(step)]


def test_a_step_takes_few_passes_and_the_smallest_shapes():
    assert shapes_for(PAGED, (1, 10)) == [(1, 1, 512)]
    assert shapes_for(PAGED, (1, 10), (5, 30), (2, 500)) == [(4, 8, 512)]
    assert shapes_for(PAGED, (1, 10), (60, 600), (1, 20)) == [(1, 64, 1024), (4, 1, 512)]
    assert shapes_for(PAGED, (1, 1400), (1, 10)) == [(1, 1, 1536), (1, 1, 512)]  # together they would gather too much
    assert shapes_for(SLOTTED, (1, 5), (1, 9)) == [(4, 1, 1500)]
    assert shapes_for(SLOTTED, (1, 5), (18, 0)) == [(1, 16, 1500), (4, 4, 1500)]
