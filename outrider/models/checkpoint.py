"""Which model to load. Light enough for a client: it imports neither torch nor transformers."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from outrider.errors import ConfigError

_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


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

    def check_unchanged(self) -> None:
        """A quick check, which sees most changes to a folder."""
        if self.digest and _sample_digest(Path(self.source)) != self.digest:
            raise ConfigError(f"the weights in {self.source} are not those that the service started with")

    def weights_id(self) -> str:
        """Tells any two sets of weights apart. It reads all of a folder."""
        if self.commit:
            return self.commit
        digest = xxhash.xxh3_128()
        with _reading(Path(self.source)) as paths:
            for path in paths:
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def file_versions(self) -> list[tuple[int, int]]:
        """Changes whenever a folder's file is written or replaced."""
        if self.commit:
            return []
        with _reading(Path(self.source)) as paths:
            return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, paths)]


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[list[Path]]:
    """Gives the config's path, and then those of the weights."""
    try:
        yield [folder / "config.json", *sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename or folder}: {error.strerror}") from None


def _sample_digest(folder: Path) -> str:
    """Reads a few hundred stretches of each weight file, since the launcher may be far from the disk."""
    with _reading(folder) as (config, *weights):
        digest = hashlib.sha256(config.read_bytes())
        for path in weights:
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
