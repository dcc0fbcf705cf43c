"""Keeps an actor running for each role: places it, connects it to its peers, sends heartbeats and replaces it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import ray

from outrider.actors.host import NO_SCHEDULER, RoleSpec
from outrider.actors.ray_host import HostActor
from outrider.actors.transport import Endpoint
from outrider.cluster.placement import reserved
from outrider.cluster.plan import Plan
from outrider.errors import ConfigError, Failure, OutriderError, ServiceError
from outrider.protocol import messages as m

logger = logging.getLogger(__name__)

_MAX_MISSED_HEARTBEATS = 3  # counted, not timed, so that a stalled supervisor kills nothing
_SLOW_WORK_FACTOR = 10  # on the timeout while an actor loads, since imports hold the GIL, and for one step
_STABLE_SECONDS = 1.0  # an actor that worked this long after loading is replaced at once
_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
_STEP_BITS = 32  # a step's id has its scheduler's incarnation above these, so no two schedulers share an id


@dataclass(eq=False)
class _ActorInstance:
    """One actor, from its placement to its end."""

    roles: list[RoleSpec]
    incarnation: int
    end: asyncio.Future[Failure] = field(default_factory=asyncio.Future)
    actor: Any = None
    loaded_at: float | None = None

    @property
    def addresses(self) -> list[str]:
        return [role.address for role in self.roles]

    def finish(self, failure: Failure) -> None:
        if not self.end.done():
            self.end.set_result(failure)


class Supervisor:
    def __init__(
        self, plan: Plan, front: Endpoint, on_scheduler: Callable[[Endpoint], None], on_lost: Callable[[m.Lost], None]
    ) -> None:
        self.serving: m.Serving | None = None  # what a new scheduler inherits
        self.scheduler_incarnation = NO_SCHEDULER
        self._plan = plan
        self._heartbeat_seconds = plan.config.freeze_timeout / _MAX_MISSED_HEARTBEATS
        self._on_scheduler, self._on_lost = on_scheduler, on_lost
        self._peers = {m.FRONT: front}
        self._instances: dict[str, _ActorInstance] = {}
        self._started: set[_ActorInstance] = set()
        self._peers_lock = asyncio.Lock()
        self._incarnations = itertools.count()
        groups = [plan.roles] if plan.config.placement == "fused" else [[role] for role in plan.roles]
        self._tasks: dict[str, asyncio.Future[Any]] = {
            roles[0].address: asyncio.ensure_future(self._keep_running(roles)) for roles in groups
        }

    def add_scorer(self) -> None:
        """One at a time. An added scorer that is lost is not replaced, unless the load asks for it again."""
        if any(not each.loaded_at for address, each in self._instances.items() if address.startswith("scorer")):
            return
        for role in self._plan.extra_scorers:
            if role.address not in self._tasks or self._tasks[role.address].done():
                self._tasks[role.address] = asyncio.ensure_future(self._run_instance([role]))
                return

    def retire(self, address: str) -> None:
        if instance := self._instances.get(address):
            instance.finish(Failure("service", "it is no longer needed"))

    def report(self, lost: m.Lost) -> None:
        """A role has failed, though its process still runs."""
        instance = self._instances.get(lost.address)
        if instance and instance.incarnation == lost.incarnation:
            if len(instance.roles) > 1 and lost.address.startswith("proposer"):  # the fused roles go on without it
                self._on_lost(lost)
            else:
                instance.finish(lost.failure)

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.wait(self._tasks.values())

    async def _keep_running(self, roles: list[RoleSpec]) -> None:
        backoff = 0.0
        while True:
            instance = await self._run_instance(roles)
            if not self.serving:
                return
            if instance.loaded_at and time.monotonic() > instance.loaded_at + _STABLE_SECONDS:
                backoff = 0.0
            await asyncio.sleep(backoff)
            backoff = min(_MAX_BACKOFF, max(_FIRST_BACKOFF, 2 * backoff))

    async def _run_instance(self, roles: list[RoleSpec]) -> _ActorInstance:
        instance = _ActorInstance(roles, next(self._incarnations))
        self._instances |= dict.fromkeys(instance.addresses, instance)
        running = asyncio.ensure_future(self._start_and_watch(instance))
        try:
            failure = await instance.end
            self._started.discard(instance)
            if m.SCHEDULER in instance.addresses:
                self.scheduler_incarnation = NO_SCHEDULER
            if self.serving:
                logger.warning("the %s has stopped: %s", " and ".join(instance.addresses), failure.message)
            for address in instance.addresses:
                del self._instances[address]
                self._peers.pop(address, None)
                self._on_lost(m.Lost(address, instance.incarnation, failure))
        finally:
            running.cancel()
            if instance.actor:
                ray.kill(instance.actor)
            await asyncio.wait([running])
        return instance

    async def _start_and_watch(self, instance: _ActorInstance) -> None:
        config = self._plan.config
        address = instance.addresses[0] if len(instance.roles) == 1 else "scorer"  # fused roles go with the scorer
        role_config = getattr(config, address.partition("/")[0])
        try:
            async with reserved(address, role_config, config.placement_timeout) as options:
                roles = [self._inherit(role, instance.incarnation) for role in instance.roles]
                instance.actor = HostActor.options(**options).remote(roles, instance.incarnation)  # type: ignore[attr-defined]
                endpoint = await self._with_timeout(instance, instance.actor.endpoint.remote(m.PROTOCOL))
                if endpoint is None:
                    raise ConfigError(f"the {address} was placed on a node with another version of Outrider")
                await self._connect_and_start(instance, endpoint)
                await self._watch(instance)
        except OutriderError as error:
            instance.finish(Failure.of(error))
        except Exception as error:
            instance.finish(Failure("service", f"the {address} actor died: {error}"))

    async def _watch(self, instance: _ActorInstance) -> None:
        """Raises when the actor dies, freezes, or never gets past one message."""
        last_count, num_stalled = None, 0
        while num_stalled <= _MAX_MISSED_HEARTBEATS * _SLOW_WORK_FACTOR:
            count = await self._with_timeout(instance, instance.actor.heartbeat.remote(self._heartbeat_seconds))
            if count is not None:
                instance.loaded_at = instance.loaded_at or time.monotonic()
                last_count, num_stalled = count, num_stalled + 1 if count == last_count else 0
        seconds = _SLOW_WORK_FACTOR * self._plan.config.freeze_timeout
        raise ServiceError(f"the {instance.addresses[0]} actor has been at one step for {seconds:g} s")

    async def _with_timeout(self, instance: _ActorInstance, call: Any) -> Any:
        """The call's result, unless it takes longer than the heartbeats that may be missed."""
        answer = asyncio.ensure_future(call)
        try:
            for _ in range(1 + _MAX_MISSED_HEARTBEATS * (1 if instance.loaded_at else _SLOW_WORK_FACTOR)):
                await asyncio.wait([answer], timeout=self._heartbeat_seconds)
                if answer.done():
                    return answer.result()
        finally:
            answer.cancel()
        raise ServiceError(f"the {instance.addresses[0]} actor does not answer")

    async def _connect_and_start(self, instance: _ActorInstance, endpoint: Endpoint) -> None:
        """The others hear of it before it starts, so that they can reply to its first messages."""
        async with self._peers_lock:
            self._peers |= dict.fromkeys(instance.addresses, endpoint)
            if m.SCHEDULER in instance.addresses:
                self.scheduler_incarnation = instance.incarnation
                self._on_scheduler(endpoint)
            routes = dict(self._peers), self.scheduler_incarnation
            await asyncio.gather(*(self._update_peers(other, *routes) for other in self._started))
            await self._with_timeout(instance, instance.actor.start.remote(*routes))
            self._started.add(instance)

    async def _update_peers(
        self, instance: _ActorInstance, peers: dict[str, Endpoint], scheduler_incarnation: int
    ) -> None:
        call = asyncio.ensure_future(instance.actor.update_peers.remote(peers, scheduler_incarnation))
        await asyncio.wait([call, instance.end], return_when=asyncio.FIRST_COMPLETED)
        if not call.cancel() and (error := call.exception()):
            instance.finish(Failure("service", f"the {instance.addresses[0]} actor cannot be reached: {error}"))

    def _inherit(self, role: RoleSpec, incarnation: int) -> RoleSpec:
        if role.address != m.SCHEDULER or not self.serving:
            return role
        spec = msgspec.structs.replace(role.spec, serving=self.serving, first_step=incarnation << _STEP_BITS)
        return msgspec.structs.replace(role, spec=spec)
