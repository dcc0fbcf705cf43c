"""The runtime object. It computes with stock transformers in float32, and raises where a card would give garbage."""

import importlib
import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[2] / "qaic_sdk"))  # the real SDK is not an installed package either
qaicrt = importlib.import_module("qaicrt")

busy_cores = Counter()  # by device, of this process's active programs
runs = []  # the shape of each run's input_ids


class QAICInferenceSession:
    def __init__(self, qpc_path, device_ids):
        self._program = program = SimpleNamespace(**json.loads((Path(qpc_path) / "programqpc.bin").read_text()))
        fits = (device in qaicrt.DEVICE_IDS and busy_cores[device] + program.num_cores <= 16 for device in device_ids)
        if len(set(device_ids)) != program.num_devices or not all(fits):
            raise RuntimeError("the program cannot be loaded")
        self._cores = dict.fromkeys(device_ids, program.num_cores)
        busy_cores.update(self._cores)
        self._model = AutoModelForCausalLM.from_pretrained(program.checkpoint, attn_implementation="eager")
        config = self._model.config
        caches = [f"past_{part}.{layer}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        self._fed = ["input_ids", "position_ids", "batch_index", *["num_logits_to_keep"] * program.is_tlm]
        self.input_names = [*self._fed, *caches]
        self.output_names = ["logits", *(f"{name}_RetainedState" for name in caches)]
        self.binding_index_map = {name: index for index, name in enumerate(self.input_names + self.output_names)}
        self.bindings = [SimpleNamespace(name=name) for name in self.binding_index_map]
        self.bindings[self.binding_index_map["logits"]].dims = [1, 1, config.vocab_size]
        self._buffers = {}
        self._texts = [[] for _ in range(program.num_slots)]  # the tokens whose keys and values a slot holds

    def deactivate(self):
        busy_cores.subtract(self._cores)
        del self._cores

    def set_buffers(self, buffers):
        if unknown := buffers.keys() - self.binding_index_map.keys():
            raise ValueError(f"no buffer is named {unknown}")  # the real one warns
        self._buffers |= {name: buffer.copy() for name, buffer in buffers.items()}

    def skip_buffers(self, skipped_buffer_names):
        self.set_buffers({name: np.array([]) for name in skipped_buffer_names})

    def run(self, inputs):
        assert self._cores
        self.set_buffers(inputs)
        num_kept = self._check_buffers()
        tokens, positions, slots = (self._buffers[name] for name in self._fed[:3])
        if len(set(slots.flat)) < len(slots) or not set(slots.flat) <= set(range(len(self._texts))):
            raise ValueError(f"batch_index must name distinct slots: {slots}")
        if tokens.min() < 0 or tokens.max() >= self._model.config.vocab_size:
            raise ValueError("a token is outside the vocabulary")
        runs.append(tokens.shape)
        logits = np.full(self._buffers["logits"].shape, np.nan, np.float32)  # what padding gives means nothing
        for line, slot in enumerate(slots.flat):
            if count := int((positions[line] != -1).sum()):
                kept = self._extend(self._texts[slot], tokens[line, :count], positions[line, :count])[-num_kept:]
                logits[line, : len(kept)] = kept
        return {"logits": np.frombuffer(logits.tobytes(), np.float32).reshape(logits.shape)}

    def _check_buffers(self):
        caches = self.binding_index_map.keys() - {*self._fed, "logits"}
        if any(name not in self._buffers or self._buffers[name].size for name in caches):
            raise ValueError("the cache's buffers were not skipped, so it does not stay on the device")
        given = {name: (buffer.shape, buffer.dtype) for name, buffer in self._buffers.items() if name not in caches}
        for batch, rows, num_kept in self._program.shapes:
            shapes = [(batch, rows), (batch, rows), (batch, 1), (num_kept, 1)]
            allowed = {name: (shape, np.int64) for name, shape in zip(self._fed, shapes, strict=False)}
            if given == allowed | {"logits": ((batch, num_kept, self._model.config.vocab_size), np.float32)}:
                return num_kept
        raise ValueError(f"no compiled shape matches {given}")

    @torch.no_grad()
    def _extend(self, text, tokens, positions):
        """Writing at a position makes all later ones stale."""
        first = positions[0]
        if first < 0 or not np.array_equal(positions, first + np.arange(len(positions))):
            raise ValueError(f"the positions {positions} are not a chain with its padding on the right")
        if first > len(text) or positions[-1] >= self._program.ctx_len:
            raise ValueError(f"the positions {positions} are beyond ctx_len, or follow one that is stale or unwritten")
        text[first:] = tokens.tolist()
        return self._model(torch.tensor([text]), use_cache=False).logits[0, first:].numpy()
