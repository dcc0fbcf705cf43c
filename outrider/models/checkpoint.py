"""Which model to load. Light enough for a client: it imports neither torch nor transformers."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from outrider.errors import ConfigError

_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Checkpoint(msgspec.Struct, frozen=True):
    """A folder, or a hub model pinned to one commit. Each node uses its own hub token."""

    source: str
    commit: str | None = None
    digest: str | None = None  # of a folder, whose files may be replaced under the same path

    @classmethod
    def resolve(cls, name: str, revision: str | None = None) -> "Checkpoint":
        from huggingface_hub import hf_hub_download

        folder = Path(name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise ConfigError(f"the model folder {name!r} has no config.json")
            return cls(str(folder.resolve()), digest=_sample_digest(folder))
        try:
            config_file = hf_hub_download(name, "config.json", revision=revision)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ConfigError(f"the model {name!r} is neither a folder nor readable on the hub: {reason}") from None
        return cls(name, commit=Path(config_file).parent.name)


def _sample_digest(folder: Path) -> str:
    """Reads a few hundred stretches of each weight file, since hashing gigabytes would slow every start."""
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
    num_threads: int | None = None  # for all shards together
    num_shards: int = 1
    taps: tuple[int, ...] = ()  # the hidden states to keep for a drafter; see `features`
    hf_overrides: dict[str, Any] = {}
    chat_template: str | None = None
    device_options: dict[str, Any] = {}  # particular to the device family, which checks them
