"""Which model to load. Light enough for a client: it imports neither torch nor transformers."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from outrider.errors import ConfigError

_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096
_WEIGHT_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]


class Checkpoint(msgspec.Struct, frozen=True):
    """A folder, or a hub model pinned to one commit. Each node uses its own hub token."""

    source: str
    commit: str | None = None
    digest: str | None = None  # of samples of a folder, whose files may be replaced under the same path

    @classmethod
    def resolve(cls, name: str, revision: str | None = None) -> "Checkpoint":
        from huggingface_hub import hf_hub_download

        folder = Path(name).expanduser()
        if name.endswith(".gguf"):
            raise ConfigError(
                f"{name} is a GGUF file, which Outrider cannot read: use the model's safetensors checkpoint"
            )
        if folder.is_dir():
            with _reading(folder):
                names = {path.name for path in folder.iterdir()}
            if "config.json" not in names:
                advice = ": merge this adapter into its base model" if "adapter_config.json" in names else ""
                raise ConfigError(f"the model folder {name!r} has no config.json{advice}")
            return cls(str(folder.resolve()), digest=_sample_digest(folder))
        try:
            config_file = hf_hub_download(name, "config.json", revision=revision)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ConfigError(f"the model {name!r} is neither a folder nor readable on the hub: {reason}") from None
        return cls(name, commit=Path(config_file).parent.name)

    def weights_id(self) -> str:
        """Tells any two sets of weights apart. It reads all of a folder's weights."""
        if self.commit:
            return self.commit
        digest = xxhash.xxh3_128()
        with _reading(self.source):
            for path in _loaded_files(Path(self.source)):
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def file_versions(self) -> list[tuple[int, int]]:
        """Changes whenever a folder's file is written or replaced."""
        if self.commit:
            return []
        with _reading(self.source):
            return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, _loaded_files(Path(self.source)))]


@contextlib.contextmanager
def _reading(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {folder}: {error}") from None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _loaded_files(folder: Path) -> list[Path]:
    """The config and the weights, chosen as transformers chooses them. A trainer keeps other files beside them."""
    config = folder / "config.json"
    named = json.loads(config.read_bytes()).get("transformers_weights")  # which may hold Infinity
    for name in [named] if named else _WEIGHT_FILES:
        if (path := folder / name).is_file():
            index = msgspec.json.decode(path.read_bytes(), type=_Index).weight_map if name.endswith(".json") else {}
            return [config, path, *(folder / shard for shard in sorted(set(index.values())))]
    return [config]


def _sample_digest(folder: Path) -> str:
    """Reads a few hundred stretches of each weight file, since the launcher may be far from the disk."""
    with _reading(folder):
        digest = hashlib.sha256((folder / "config.json").read_bytes())
        for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class ModelSpec(msgspec.Struct, frozen=True):
    """A checkpoint and how to run it."""

    checkpoint: Checkpoint
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str | None = None
    is_drafter: bool = False  # it cannot change a reply, so a device may give up precision for speed
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    kv_cache_memory_bytes: int | None = None
    cache_must_hold_context: bool = True
    prefix_cache_bytes: int = 0  # for what no request holds; 0 turns prefix caching off
    num_threads: int | None = None  # for all ranks together
    tp_size: int = 1
    aux_layer_ids: tuple[int, ...] = ()  # the hidden states to keep for a draft head; see `hidden_states`
    hf_overrides: dict[str, Any] = {}
    chat_template: str | None = None
    device_options: dict[str, Any] = {}  # particular to the device family, which checks them
