"""Resolves what a config leaves to the hardware: each role's device, the cards that it reserves, and the placement."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from outrider.config import Config, ProposerConfig, RoleConfig, ScorerConfig
from outrider.devices import FAMILIES, HOST
from outrider.devices.family import Family, Feature
from outrider.errors import ConfigError
from outrider.executor.loader import require

logger = logging.getLogger(__name__)

_SHARE = "gpu_memory_utilization"


@dataclass(frozen=True)
class Node:
    resources: dict[str, float]
    labels: dict[str, str]


Cluster = Sequence[Node] | None  # None: there is only this machine


def resolve_auto(config: Config, cluster: Cluster) -> Config:
    """The same config with nothing left on auto."""
    scorer = _scorer(config, cluster)
    proposer = _proposer(config, scorer, cluster)
    placement, sharing = config.placement, _sharing_cards(scorer, proposer)
    if placement == "auto":
        placement = "fused" if sharing and not _has_own_place(proposer) and not config.has_replicas else "split"
    if sharing and placement != "split":
        scorer, proposer = sharing
    if placement != "local":
        beside = [proposer] if placement == "fused" else []
        scorer = _with_cards(scorer, "scorer", beside, config.tensor_parallel_size, cluster)
        proposer = _with_cards(proposer, "proposer", [], 1, cluster)
        if placement == "fused":  # the one actor goes where the scorer says
            cards = {name: n for name, n in proposer.resources.items() if name == _family_of(proposer).resource}
            scorer = _changed(scorer, resources=cards | scorer.resources)
        if cluster is None:
            _check_enough_cards([scorer, proposer] if placement == "split" else [scorer])
    scorer = _with_memory_share(scorer, scorer)
    is_beside = placement != "split" and proposer.device == scorer.device
    proposer = _with_memory_share(proposer, scorer if is_beside else proposer)
    budget = config.max_num_batched_tokens or _family_of(scorer).max_num_batched_tokens
    return _changed(config, scorer=scorer, proposer=proposer, placement=placement, max_num_batched_tokens=budget)


def _scorer(config: Config, cluster: Cluster) -> ScorerConfig:
    scorer = _on_device(config.scorer, "scorer", config.scorer.device or config.device, cluster)
    family = _family_of(scorer)
    require(scorer.device or HOST, Feature.TENSOR_PARALLEL, config.tensor_parallel_size > 1)
    if (share := config.gpu_memory_utilization) and family.memory_share:
        return _changed(scorer, device_options=scorer.device_options | {_SHARE: share})
    if share:  # no error, so that a script for vLLM runs anywhere
        logger.warning("gpu_memory_utilization has no effect on the device %s", scorer.device)
    return scorer


def _proposer(config: Config, scorer: ScorerConfig, cluster: Cluster) -> ProposerConfig:
    if not (config.speculative_config.model and config.speculative_config.max_draft_size):
        return _changed(config.proposer, device=HOST)  # lookup needs no card
    device = config.proposer.device or config.device
    if device == "auto" and not _has_own_place(config.proposer):
        device = scorer.device or HOST
    return _on_device(config.proposer, "proposer", device, cluster)


def _sharing_cards(scorer: ScorerConfig, proposer: ProposerConfig) -> tuple[ScorerConfig, ProposerConfig] | None:
    """The two with the options under which one process needs fewer cards than two, if there are any."""
    family = _family_of(scorer)
    if not family.resource or scorer.device != proposer.device:
        return None
    target = family.shared_options[0] | scorer.device_options
    drafter = family.shared_options[1] | proposer.device_options
    if family.cards_for([target, drafter]) == family.cards_for([target]) + family.cards_for([drafter]):
        return None
    return _changed(scorer, device_options=target), _changed(proposer, device_options=drafter)


def _has_own_place(role: RoleConfig) -> bool:
    return bool(role.labels or role.resources)


def _changed[Part: BaseModel](part: Part, **values: Any) -> Part:
    return part.model_copy(update=values)


def _find_device(role: RoleConfig, cluster: Cluster) -> str:
    """The family whose cards the role asks for, or else the first with a card where the role may run."""
    if cluster is None:
        present = [name for name, family in FAMILIES.items() if family.count_cards()]
        asked = [name for name in present if FAMILIES[name].resource in role.resources]
    else:
        nodes = [node for node in cluster if _suits(node, role)]
        present = [name for name, family in FAMILIES.items() if any(family.resource in n.resources for n in nodes)]
        asked = [name for name, family in FAMILIES.items() if family.resource in role.resources]  # nodes may come
    return [*asked, *present, HOST][0]


def _suits(node: Node, role: RoleConfig) -> bool:
    has_resources = all(node.resources.get(name, 0) >= amount for name, amount in role.bundle.items())
    return has_resources and role.labels.items() <= node.labels.items()


def _on_device[Role: RoleConfig](role: Role, name: str, device: str, cluster: Cluster) -> Role:
    if device == "auto":
        device = _find_device(role, cluster)
    if cluster is None and (obstacle := FAMILIES[device].find_obstacle()):
        raise ConfigError(f"the {name} cannot run on the device {device} here: {obstacle}")
    if role.device_options and device == HOST:
        raise ConfigError(f"the {name} runs on the device {device}, which takes no device_options")
    return _changed(role, device=device)


def _family_of(role: RoleConfig) -> Family:
    return FAMILIES[role.device or HOST]


def _with_cards[Role: RoleConfig](
    role: Role, name: str, beside: Sequence[RoleConfig], tp_size: int, cluster: Cluster
) -> Role:
    """`beside` are the roles in the same process."""
    family = _family_of(role)
    if not family.resource:
        return role
    if amount := role.resources.get(family.resource):
        if amount % 1 and not family.has_divisible_cards:
            raise ConfigError(f"the {name} asks for {amount:g} {family.resource}, which is reserved only whole")
        return role
    if cluster is None and family.is_emulated:  # or else its backend will say what is wrong
        return role
    others = [each.device_options for each in beside if each.device == role.device]
    per_rank = family.cards_for([role.device_options, *others])
    return _changed(role, resources=role.resources | {family.resource: tp_size * per_rank})


def _with_memory_share[Role: RoleConfig](role: Role, owner: RoleConfig) -> Role:
    """The share is that of a process, and `owner` is the role that reserves its card."""
    family = _family_of(role)
    if not family.memory_share or _SHARE in role.device_options:
        return role
    fraction = min(1, owner.resources.get(family.resource or "") or 1)
    share = owner.device_options.get(_SHARE, fraction * family.memory_share)
    return _changed(role, device_options=role.device_options | {_SHARE: share})


def _check_enough_cards(roles: list[ScorerConfig | ProposerConfig]) -> None:
    """A cluster may grow, so there a role waits for its cards. This machine will not."""
    for family in FAMILIES.values():
        needed = sum(role.replicas * role.resources.get(family.resource or "", 0) for role in roles)
        if needed and 0 < (count := family.count_cards()) < needed:
            raise ConfigError(
                f"the roles need {needed:g} {family.resource}, and this machine has {count}. "
                "Fuse the roles, split a card between them, or draft on the CPU"
            )
