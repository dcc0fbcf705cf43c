"""Keeps an actor running for each role: places it, introduces it to the others, watches it and replaces it."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import ray

from outrider.actors.host import RoleSpec
from outrider.actors.ray_host import HostActor
from outrider.actors.transport import Endpoint
from outrider.cluster.placement import reserved
from outrider.cluster.plan import Plan
from outrider.errors import ConfigError, Failure, OutriderError, ServiceError
from outrider.protocol import messages as m

logger = logging.getLogger(__name__)

_NUM_MISSES = 3  # looks that a process may leave unanswered; counted, so a pause of our own accuses nobody
_SLOW_WORK_FACTOR = 10  # times as many while it loads, since imports hold Python's lock, and for one step
_STABLE_SECONDS = 1.0  # an actor that worked this long after loading is replaced at once
_FIRST_PAUSE, _MAX_PAUSE = 0.5, 30.0
_STEP_BITS = 32


@dataclass(eq=False)
class _Life:
    """One actor, from its placement to its end."""

    roles: list[RoleSpec]
    incarnation: int
    end: asyncio.Future[Failure] = field(default_factory=asyncio.Future)
    actor: Any = None
    loaded_at: float = math.inf

    @property
    def is_loaded(self) -> bool:
        return self.loaded_at < math.inf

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
        self.scheduler_incarnation = -1  # while there is none
        self._plan = plan
        self._on_scheduler, self._on_lost = on_scheduler, on_lost
        self._peers = {m.FRONT: front}
        self._lives: dict[str, _Life] = {}
        self._wired: set[_Life] = set()
        self._wiring = asyncio.Lock()
        self._incarnations = itertools.count()
        groups = [plan.roles] if plan.config.placement == "fused" else [[role] for role in plan.roles]
        self._tasks: dict[str, asyncio.Future[Any]] = {
            roles[0].address: asyncio.ensure_future(self._keep(roles)) for roles in groups
        }

    def add_scorer(self) -> None:
        """One at a time. An added scorer that is lost is not replaced, unless the load asks for it again."""
        if any(not life.is_loaded for address, life in self._lives.items() if address.startswith("scorer")):
            return
        for role in self._plan.extra_scorers:
            if role.address not in self._tasks or self._tasks[role.address].done():
                self._tasks[role.address] = asyncio.ensure_future(self._live([role]))
                return

    def retire(self, address: str) -> None:
        if life := self._lives.get(address):
            life.finish(Failure("service", "it is no longer needed"))

    def report(self, lost: m.Lost) -> None:
        """A role has failed, though its process lives."""
        life = self._lives.get(lost.address)
        if life and life.incarnation == lost.incarnation:
            if len(life.roles) > 1 and lost.address.startswith("proposer"):  # not worth the roles beside it
                self._on_lost(lost)
            else:
                life.finish(lost.failure)

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.wait(self._tasks.values())

    async def _keep(self, roles: list[RoleSpec]) -> None:
        pause = 0.0
        while True:
            life = await self._live(roles)
            if not self.serving:
                return
            if time.monotonic() > life.loaded_at + _STABLE_SECONDS:
                pause = 0.0
            await asyncio.sleep(pause)
            pause = min(_MAX_PAUSE, max(_FIRST_PAUSE, 2 * pause))

    async def _live(self, roles: list[RoleSpec]) -> _Life:
        life = _Life(roles, next(self._incarnations))
        self._lives |= dict.fromkeys(life.addresses, life)
        running = asyncio.ensure_future(self._run(life))
        try:
            failure = await life.end
            self._wired.discard(life)
            if m.SCHEDULER in life.addresses:
                self.scheduler_incarnation = -1
            if self.serving:
                logger.warning("the %s has stopped: %s", " and ".join(life.addresses), failure.message)
            for address in life.addresses:
                del self._lives[address]
                self._peers.pop(address, None)
                self._on_lost(m.Lost(address, life.incarnation, failure))
        finally:
            running.cancel()
            if life.actor:
                ray.kill(life.actor)
            await asyncio.wait([running])
        return life

    async def _run(self, life: _Life) -> None:
        config = self._plan.config
        address = life.addresses[0] if len(life.roles) == 1 else "scorer"  # fused roles go where the scorer goes
        try:
            async with reserved(address, getattr(config, address.partition("/")[0]), config.placement_timeout) as place:
                roles = [self._inherit(role, life.incarnation) for role in life.roles]
                life.actor = HostActor.options(**place).remote(roles, life.incarnation)  # type: ignore[attr-defined]
                endpoint = await self._answer(life, life.actor.endpoint.remote(m.PROTOCOL))
                if endpoint is None:
                    raise ConfigError(f"the {address} was placed on a node with another version of Outrider")
                await self._introduce(life, endpoint)
                await self._watch(life)
        except OutriderError as error:
            life.finish(Failure.of(error))
        except Exception as error:
            life.finish(Failure("service", f"the {address} actor died: {error}"))

    async def _watch(self, life: _Life) -> None:
        """Raises when the actor dies, freezes, or never gets past one message."""
        last_turn, num_stalled = None, 0
        while num_stalled <= _NUM_MISSES * _SLOW_WORK_FACTOR:
            turn = await self._answer(life, life.actor.heartbeat.remote(self._look_seconds))
            if turn is not None:
                life.loaded_at = min(life.loaded_at, time.monotonic())
                last_turn, num_stalled = turn, num_stalled + 1 if turn == last_turn else 0
        seconds = _SLOW_WORK_FACTOR * self._plan.config.freeze_timeout
        raise ServiceError(f"the {life.addresses[0]} actor has been at one step for {seconds:g} s")

    @property
    def _look_seconds(self) -> float:
        return self._plan.config.freeze_timeout / _NUM_MISSES

    async def _answer(self, life: _Life, call: Any) -> Any:
        answer = asyncio.ensure_future(call)
        try:
            for _ in range(1 + _NUM_MISSES * (1 if life.is_loaded else _SLOW_WORK_FACTOR)):
                await asyncio.wait([answer], timeout=self._look_seconds)
                if answer.done():
                    return answer.result()
        finally:
            answer.cancel()
        raise ServiceError(f"the {life.addresses[0]} actor does not answer")

    async def _introduce(self, life: _Life, endpoint: Endpoint) -> None:
        """The others hear of it before it starts, so they can answer whatever it sets off."""
        async with self._wiring:
            self._peers |= dict.fromkeys(life.addresses, endpoint)
            if m.SCHEDULER in life.addresses:
                self.scheduler_incarnation = life.incarnation
                self._on_scheduler(endpoint)
            wiring = dict(self._peers), self.scheduler_incarnation
            await asyncio.gather(*(self._rewire(other, *wiring) for other in self._wired))
            await self._answer(life, life.actor.start.remote(*wiring))
            self._wired.add(life)

    async def _rewire(self, life: _Life, peers: dict[str, Endpoint], scheduler_incarnation: int) -> None:
        call = asyncio.ensure_future(life.actor.rewire.remote(peers, scheduler_incarnation))
        await asyncio.wait([call, life.end], return_when=asyncio.FIRST_COMPLETED)
        if not call.cancel() and (error := call.exception()):
            life.finish(Failure("service", f"the {life.addresses[0]} actor cannot be reached: {error}"))

    def _inherit(self, role: RoleSpec, incarnation: int) -> RoleSpec:
        if role.address != m.SCHEDULER or not self.serving:
            return role
        spec = msgspec.structs.replace(role.spec, serving=self.serving, first_step=incarnation << _STEP_BITS)
        return msgspec.structs.replace(role, spec=spec)
