"""The one frozen config of a service. Names follow vLLM's."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from ruamel.yaml import YAML, YAMLError

from outrider.devices import FAMILIES, HOST
from outrider.drafters.spec import LOOKUP_METHODS, MODEL_METHODS
from outrider.errors import ConfigError
from outrider.protocol.messages import MAX_UNVERIFIED
from outrider.validation import validated

ModelName = Annotated[
    str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name), Field(min_length=1)
]
if TYPE_CHECKING:
    Device = str
    Method = str
else:
    Device = Literal["auto", *sorted(FAMILIES)]
    Method = Literal["none", *LOOKUP_METHODS, *MODEL_METHODS]

_ADAPTIVE_DRAFT_SIZE, _FIXED_DRAFT_SIZE = 31, 5  # the defaults of num_speculative_tokens


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class SpeculativeConfig(_Frozen):
    method: Method | None = None
    model: ModelName | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=0, le=MAX_UNVERIFIED - 1)
    prompt_lookup_min: int = Field(default=1, ge=1, le=64)
    prompt_lookup_max: int = Field(default=32, ge=1, le=64)
    acceptance: Literal["match", "ratio"] = "match"
    adaptive: bool = True
    draft_tensor_parallel_size: Literal[1] = 1  # vLLM's scripts often say so

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.method in MODEL_METHODS and not self.model:
            raise ValueError(f"the method {self.method} needs a model")
        if self.method in ("none", *LOOKUP_METHODS) and self.model:
            raise ValueError(f"the method {self.method} takes no model")
        if self.revision and not self.model:
            raise ValueError("revision is that of a model, and none is given")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self

    @property
    def max_draft_size(self) -> int:
        if self.method == "none":
            return 0
        default = _ADAPTIVE_DRAFT_SIZE if self.adaptive else _FIXED_DRAFT_SIZE
        return default if self.num_speculative_tokens is None else self.num_speculative_tokens


class RoleConfig(_Frozen):
    """Where one replica of a role runs. By default it reserves only the cards that it uses."""

    device: Device | None = None
    device_options: dict[str, Any] = {}
    num_cpus: float = Field(default=0, ge=0)
    resources: dict[str, PositiveFloat] = {}
    labels: dict[str, str] = {}

    @model_validator(mode="after")
    def _has_cpus_once(self) -> Self:
        if "CPU" in self.resources:
            raise ValueError("give CPUs as num_cpus")
        return self

    @property
    def bundle(self) -> dict[str, float]:
        """All that it reserves, by Ray's names."""
        return self.resources | ({"CPU": self.num_cpus} if self.num_cpus else {})


class ProposerConfig(RoleConfig):
    replicas: PositiveInt = 1


class ScorerConfig(RoleConfig):
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise ValueError("max_replicas is below replicas")
        return self

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas


class Config(_Frozen):
    model: ModelName
    """A hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    speculative_config: Annotated[SpeculativeConfig, BeforeValidator(lambda value: {} if value is None else value)] = (
        SpeculativeConfig()
    )
    """How to draft. By default, lookup alone."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """With float32, activations and the KV cache are never rounded to 16 bits."""
    quantization: Literal["int8"] | None = None
    """Quantize the target as it loads."""
    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its reply. By default, the model's own limit."""
    max_num_seqs: PositiveInt = 256
    """The most requests that run at once on a scorer."""
    max_num_batched_tokens: int | None = Field(default=None, ge=2, le=65536)
    """The most tokens in a step. By default 256, or 2048 on a GPU."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of a GPU's memory for the scorer's process, with any drafter in it."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """The most memory for the target's KV cache. By default, a share of what is free."""
    enable_prefix_caching: bool = True
    """Reuse what was computed for earlier requests that began with the same tokens."""
    prefix_cache_memory_bytes: PositiveInt = 10**9
    """The most memory that the target keeps for prefixes which no request is using. A drafter gets an eighth."""
    num_threads: PositiveInt | None = None
    """CPU threads for each model. By default, one for each core."""
    tensor_parallel_size: PositiveInt = 1
    """Split each scorer over this many processes on its node. They share its threads."""
    served_model_name: str | None = None
    """The model's name in the HTTP API."""
    chat_template: str | None = None
    """A Jinja template, or the path of one, in place of the model's."""
    hf_overrides: dict[str, Any] = {}
    """Values that replace those in the model's config.json."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] = "raw_logprobs"
    """Whether logprobs come before or after penalties, masks, temperature and truncation."""
    device: Device = "auto"
    """The device family. By default an accelerator, if the cluster or this machine has one."""
    placement: Literal["auto", "split", "fused", "local"] = "auto"
    """An actor for each role, one for all, or this process and no Ray. By default split, or fused to share a card."""
    scorer: ScorerConfig = ScorerConfig()
    """The scorers' device, device_options, num_cpus, resources, labels, replicas and max_replicas."""
    proposer: ProposerConfig = ProposerConfig()
    """The proposers' device, device_options, num_cpus, resources, labels and replicas."""
    scheduler: RoleConfig = RoleConfig()
    """The scheduler's num_cpus, resources and labels."""
    sampler: RoleConfig = RoleConfig()
    """The sampler's num_cpus, resources and labels."""
    overlap: bool | None = None
    """Draft for half of the requests while the others are scored. By default, if the two have their own hardware."""
    placement_timeout: PositiveFloat = 300
    """Seconds to wait for a role's resources."""
    recovery_timeout: PositiveFloat = 300
    """Seconds that requests wait for a lost role to be replaced."""
    freeze_timeout: PositiveFloat = 30
    """Seconds after which a process that does not answer is replaced."""
    scale_up_delay: PositiveFloat = 5
    """Seconds of queueing after which a scorer is added."""
    scale_down_delay: PositiveFloat = 60
    """Seconds of light load after which an added scorer is drained."""
    address: str | None = None
    """A Ray cluster to join. By default, a private Ray is started if none is connected."""
    name: str | None = Field(default=None, pattern=r"^[\w.-]{1,128}$")
    """Leave the service running on the cluster under this name."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.placement == "local" and (self.name or self.address):
            raise ValueError("the local placement uses no Ray, so it takes no name or address")
        if self.placement in ("fused", "local") and self.has_replicas:
            raise ValueError("replicas need the split placement")
        host_roles = self.scheduler, self.sampler
        if any(role.device_options or role.device not in (None, "auto", HOST) for role in host_roles):
            raise ValueError("only the scorer and the proposer take a device or device_options")
        return self

    @property
    def has_replicas(self) -> bool:
        return max(self.scorer.replica_limit, self.proposer.replicas) > 1

    @classmethod
    def of(cls, **options: Any) -> Self:
        return validated(cls, options, ConfigError)

    @classmethod
    def from_yaml(cls, path: str | Path, **overrides: Any) -> Self:
        """Overrides replace the file's values, and those of `speculative_config` do so key by key."""
        try:
            options = YAML(typ="safe", pure=True).load(Path(path).read_bytes()) or {}  # it refuses a repeated key
        except (OSError, YAMLError) as error:
            raise ConfigError(f"cannot read the config {path}: {error}") from None
        if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
            raise ConfigError(f"the config {path} must map option names to values")
        if isinstance(options.get("speculative_config"), dict) and "speculative_config" in overrides:
            overrides["speculative_config"] = options["speculative_config"] | overrides["speculative_config"]
        return cls.of(**options | overrides)
