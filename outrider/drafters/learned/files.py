"""Reads a checkpoint that transformers has no class for."""

import functools
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.checkpoint import Checkpoint
from outrider.models.loading import find_file

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.safetensors", "medusa_lm_head.pt")


class Files:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    @functools.cached_property
    def file_of_tensor(self) -> dict[str, str]:
        for name in _WEIGHT_FILES:
            if find_file(self.checkpoint, index := f"{name}.index.json"):
                return self._json(index)["weight_map"]
            if find_file(self.checkpoint, name):
                return dict.fromkeys(self._load(name), name)
        raise ConfigError(f"{self.checkpoint.source} has none of {', '.join(_WEIGHT_FILES)}")

    def tensors(self) -> dict[str, Tensor]:
        """Copies, since a tensor that maps its file would follow a change to it."""
        files = set(self.file_of_tensor.values())
        return {name: tensor.clone() for file in files for name, tensor in self._load(file).items()}

    def tensor(self, name: str) -> Tensor:
        """A copy. Fetches only the file that has it."""
        return self._load(self.file_of_tensor[name])[name].clone()

    def _path(self, name: str) -> Path:
        if not (path := find_file(self.checkpoint, name)):
            raise ConfigError(f"{self.checkpoint.source} lacks {name}")
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{name} of {self.checkpoint.source} is unreadable: permission denied")
        return Path(path)

    def _json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{name} of {self.checkpoint.source} is not a JSON object: {error}") from None

    def _load(self, name: str) -> dict[str, Tensor]:
        path, where = self._path(name), f"{name} of {self.checkpoint.source}"
        try:
            if name.endswith(".safetensors"):
                return load_file(path)
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise ConfigError(f"{where} is damaged, or holds more than tensors and is not safe to load") from None
        except (SafetensorError, RuntimeError, OSError, EOFError) as error:
            raise ConfigError(f"{where} is damaged: {error}") from None
        if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
            raise ConfigError(f"{where} does not map names to tensors")
        return tensors
