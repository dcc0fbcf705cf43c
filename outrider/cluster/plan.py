"""Resolves a config into the roles to start, giving each only its own part."""

import hashlib
from pathlib import Path

import msgspec

from outrider.actors.host import RoleSpec
from outrider.actors.specs import ScorerSpec
from outrider.client.connection import ServiceInfo
from outrider.cluster.hardware import Cluster, resolve_auto
from outrider.config import Config, RoleConfig
from outrider.devices import FAMILIES, HOST
from outrider.devices.family import Feature
from outrider.drafters.spec import DrafterSpec
from outrider.errors import ConfigError
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.protocol import messages as m
from outrider.sched.context import SchedulerSpec

_DRAFTER_CACHE_DIVISOR = 8  # its KV cache per token is about this much smaller, so it keeps as many as the target


class Plan(msgspec.Struct, frozen=True):
    asked: Config
    config: Config  # the same, with nothing left on auto
    roles: list[RoleSpec]
    target: ModelSpec
    extra_scorers: list[RoleSpec] = []  # started only under load

    def info(self, serving: m.Serving, front_node: str | None = None) -> ServiceInfo:
        config, speculation = self.config, self.config.speculative_config
        decides_replies = (
            self.target.checkpoint,
            config.dtype,
            config.tensor_parallel_size,
            config.hf_overrides,
            config.logprobs_mode,
            serving.model_info,
        )
        digest = hashlib.sha256(msgspec.json.encode((*decides_replies, config.quantization), order="sorted"))
        return ServiceInfo(
            model_info=serving.model_info,
            front_node=front_node,
            model_name=config.served_model_name or config.model,
            fingerprint=digest.hexdigest()[:16],
            weights_id=serving.weights_id,
            numeric_class=serving.numeric_class,
            max_draft_size=speculation.max_draft_size,
            accepts_by_ratio=speculation.acceptance == "ratio",
            config=self.asked.model_dump(mode="json", exclude={"address"}),
        )


def make_plan(asked: Config, cluster: Cluster = None) -> Plan:
    config = resolve_auto(asked, cluster)
    speculation = config.speculative_config
    assert config.max_num_batched_tokens
    target = ModelSpec(
        Checkpoint.resolve(config.model, config.revision),
        device=config.scorer.device or HOST,
        device_options=config.scorer.device_options,
        dtype=config.dtype,
        quantization=config.quantization,
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        kv_cache_memory_bytes=config.kv_cache_memory_bytes,
        prefix_cache_bytes=_prefix_cache_bytes(config),
        tp_size=config.tensor_parallel_size,
        num_threads=_num_threads(config, config.scorer),
        hf_overrides=config.hf_overrides,
        chat_template=_read_template(config.chat_template),
    )
    needs_costs = speculation.adaptive and speculation.max_draft_size > 0
    drafter = _drafter_spec(config, target) if speculation.max_draft_size else None
    scorer = ScorerSpec(target, logprobs_mode=config.logprobs_mode, measures_passes=needs_costs, drafter=drafter)
    scorers = [RoleSpec(f"scorer/{index}", scorer, target.device) for index in range(config.scorer.replica_limit)]
    workers = [*scorers[: config.scorer.replicas], RoleSpec(m.SAMPLER, None)]
    extra_scorers = scorers[config.scorer.replicas :]
    if drafter:
        device = config.proposer.device or HOST
        workers += [RoleSpec(f"proposer/{index}", drafter, device) for index in range(config.proposer.replicas)]
    scheduler = SchedulerSpec(
        workers=[role.address for role in workers],
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        num_speculative_tokens=speculation.max_draft_size,
        adaptive=speculation.adaptive,
        trees=speculation.adaptive,
        steps_in_flight=2 if _overlaps(config) else 1,
        recovery_timeout=config.recovery_timeout,
        scale_up_delay=config.scale_up_delay if extra_scorers else None,
        scale_down_delay=config.scale_down_delay,
    )
    roles = [RoleSpec(m.SCHEDULER, scheduler), *workers]
    return Plan(asked=asked, config=config, roles=roles, target=target, extra_scorers=extra_scorers)


def _num_threads(config: Config, role: RoleConfig) -> int | None:
    return config.num_threads or (max(1, int(role.num_cpus)) if role.num_cpus else None)


def _overlaps(config: Config) -> bool:
    """Halving a batch costs a second forward pass, which only a draft model on its own hardware wins back."""
    if config.overlap is not None:
        return config.overlap
    scorer, proposer = config.scorer, config.proposer
    are_apart = (scorer.bundle and proposer.bundle) or scorer.device != proposer.device
    return bool(config.placement == "split" and are_apart and config.speculative_config.model)


def _drafter_spec(config: Config, target: ModelSpec) -> DrafterSpec:
    speculation, device, model = config.speculative_config, config.proposer.device or HOST, None
    if speculation.model:
        model = ModelSpec(
            Checkpoint.resolve(speculation.model, speculation.revision),
            device=device,
            device_options=config.proposer.device_options,
            is_drafter=True,
            quantization=None if Feature.INT8 in FAMILIES[device].lacks else "int8",
            max_model_len=config.max_model_len,
            max_num_seqs=config.max_num_seqs,
            prefix_cache_bytes=_prefix_cache_bytes(config) // _DRAFTER_CACHE_DIVISOR,
            num_threads=_num_threads(config, config.proposer),
        )
    return DrafterSpec(
        method=speculation.method,
        model=model,
        prompt_lookup_min=speculation.prompt_lookup_min,
        prompt_lookup_max=speculation.prompt_lookup_max,
        target=target,
    )


def _prefix_cache_bytes(config: Config) -> int:
    return config.prefix_cache_memory_bytes if config.enable_prefix_caching else 0


def _read_template(template: str | None) -> str | None:
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"chat_template is neither a Jinja template nor a readable file: {error}") from None
