"""A model on AI100 devices. A request has one cache slot, and a rejected draft token is just overwritten."""

import contextlib
from typing import Any

import numpy as np

from outrider.devices.buckets import BucketedRunner, Buckets, Piece, Shape
from outrider.devices.qaic import sdk
from outrider.devices.qaic.claims import claimed
from outrider.devices.qaic.options import QaicOptions
from outrider.errors import ConfigError
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import read_model_info
from outrider.models.reference import DRAFTING, find_difference
from outrider.models.refusals import refusal
from outrider.protocol.messages import Capabilities

_TARGET_TYPES = ("llama", "qwen2", "qwen3")  # those for which QEfficient can return several rows of logits
_PADDING = -1


class QaicRunner(BucketedRunner):
    def __init__(self, spec: ModelSpec, config: Any) -> None:
        options = QaicOptions.of(spec)
        self.model_info, self.max_num_tokens = read_model_info(spec, config), spec.max_num_batched_tokens
        if misfit := _find_misfit(spec, config):
            raise refusal(spec, config, misfit)
        prefill_len, lengths = options.prefill_seq_len, [0] if spec.is_drafter else sorted(options.draft_lengths)
        context = -(-self.model_info.max_model_len // prefill_len) * prefill_len
        self.num_blocks, self.draft_width = _count_slots(spec, config, options, context), lengths[-1] + 1
        decoding = [Shape(self.num_blocks, length + 1, context) for length in lengths]
        self._buckets = Buckets([Shape(1, prefill_len, context, last_only=True), *decoding])
        arguments = options.model_dump(include={"num_devices", "num_cores", "prefill_seq_len", "mxint8_kv_cache"}) | {
            "ctx_len": context,
            "full_batch_size": self.num_blocks,
            "mxfp6_matmul": spec.is_drafter if options.mxfp6_matmul is None else options.mxfp6_matmul,
            "aic_enable_depth_first": True,
        }
        if not spec.is_drafter:
            arguments["num_speculative_tokens"] = lengths if len(lengths) > 1 else lengths[0]
        precision = ("mxfp6+" if arguments["mxfp6_matmul"] else "") + "float16" + "+mxint8" * options.mxint8_kv_cache
        numeric_class = f"qaic/{precision}/{options.num_devices}x{options.num_cores} cores"
        self.capabilities = Capabilities(
            numeric_class, context, trees=False, is_invariant=False, paged=False, max_draft_size=lengths[-1]
        )
        with contextlib.ExitStack() as held:
            device_ids = held.enter_context(claimed(sdk.visible_devices(), options))
            text = self._trial_texts()[0][:prefill_len]
            try:
                path, expected = sdk.find_or_build(spec, config, arguments, text, self.model_info.max_model_len)
                self._program = sdk.Program(path, device_ids)
            except ConfigError:
                raise
            except Exception as error:  # the export of a model that QEfficient does not know fails in many ways
                raise refusal(spec, config, f"{type(error).__name__}: {error}") from error
            held.callback(self._program.close)
            if fault := self._try_shapes(text, expected, DRAFTING if spec.is_drafter else precision):
                raise refusal(spec, config, fault)
            self._held = held.pop_all()

    def forward(self, seqs: list[SequenceInput]) -> np.ndarray:
        """Prompt logprobs take the decode shapes, the only ones with logits for each token."""
        logits = np.empty((sum(len(seq.logits_indices) for seq in seqs), self.model_info.vocab_size), np.float32)
        for shape, pieces in self._buckets.passes(seqs):
            for piece, rows in zip(pieces, self._run(shape, pieces), strict=True):
                for index, row in piece.logits_indices():
                    logits[row] = rows[0 if shape.last_only else index]
        return logits

    def close(self) -> None:
        self._held.close()

    def _run(self, shape: Shape, pieces: list[Piece]) -> list[np.ndarray]:
        """A decoding shape has a line for each cache slot, in use or not, so that no slot is named twice."""
        slots = [piece.seq.blocks[0] for piece in pieces]
        lines = slots if shape.batch == self.num_blocks else range(len(pieces))
        tokens, positions = (np.full((shape.batch, shape.tokens), filler, np.int64) for filler in (0, _PADDING))
        slot_of_line = np.arange(shape.batch, dtype=np.int64)[:, None]
        for line, slot, piece in zip(lines, slots, pieces, strict=True):
            count = len(piece.indices)
            tokens[line, :count], positions[line, :count], slot_of_line[line] = piece.tokens, piece.slots, slot
        logits = self._program.run(shape, tokens, positions, slot_of_line)
        return [logits[line] for line in lines]

    def _try_shapes(self, text: list[int], expected: np.ndarray, precision: str) -> str | None:
        """Each shape must continue a text as the reference does, which tries the cache and the padding too."""
        prefill, *others = reversed(self._buckets.shapes)

        def logits(shape: Shape, first: int, end: int) -> np.ndarray:
            return self._run(shape, [Piece(SequenceInput(text, 0, [0], ()), range(first, end), {})])[0][0]

        prefilled = np.stack([logits(prefill, 0, index + 1) for index in range(len(text))])
        if fault := find_difference(prefilled, expected, precision):
            return fault
        for shape in others:
            logits(prefill, 0, len(text))  # then backwards, so that each token reads only what the prefill wrote
            decoded = np.stack([logits(shape, index, index + 1) for index in reversed(range(len(text)))])[::-1]
            if fault := find_difference(decoded, prefilled, precision, "the prefill"):
                return fault
        return None


def _find_misfit(spec: ModelSpec, config: Any) -> str | None:
    if not spec.is_drafter and config.model_type not in _TARGET_TYPES:
        return f"QEfficient can verify drafts only for {', '.join(_TARGET_TYPES)}"
    return None if spec.dtype in ("auto", "float16") else f"the card computes in float16, and dtype is {spec.dtype}"


def _count_slots(spec: ModelSpec, config: Any, options: QaicOptions, context: int) -> int:
    count = min(options.full_batch_size, spec.max_num_seqs)
    if not spec.kv_cache_memory_bytes:
        return count
    text = config.get_text_config()
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    num_heads = text.num_hidden_layers * getattr(text, "num_key_value_heads", text.num_attention_heads)
    slot_bytes = context * 2 * num_heads * head_size * (1 if options.mxint8_kv_cache else 2)
    if spec.kv_cache_memory_bytes < slot_bytes:
        raise ConfigError(
            f"too little memory: a cache slot of {context} tokens needs {slot_bytes} bytes. "
            "Lower max_model_len or raise kv_cache_memory_bytes"
        )
    return min(count, spec.kv_cache_memory_bytes // slot_bytes)
