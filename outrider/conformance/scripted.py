"""An engine that verifies the drafts that a check wants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from outrider.actors.host import RoleSpec
from outrider.client.handle import Handle
from outrider.cluster.local import LocalConnection
from outrider.cluster.plan import make_plan
from outrider.config import Config
from outrider.drafters.base import Drafter, DraftToken
from outrider.protocol.messages import SCHEDULER

Script = Callable[[list[int]], list[int]]  # from the reply so far, draft tokens included, to the next draft tokens


class ScriptedDrafter(Drafter):
    name = "scripted"

    def __init__(self, script: Script) -> None:
        self.script = script

    def propose(self, nodes: Sequence[Any]) -> list[list[DraftToken]]:
        so_far = ([*request.tokens[request.num_prompt_tokens :], *path] for request, path in nodes)
        return [[DraftToken(token, 0.9) for token in self.script(tokens)] for tokens in so_far]


def scripted_engine(config: Config, script: Script) -> Handle:
    """Its drafts branch wherever the script gives several tokens, even with a fixed draft length."""

    def changed(role: RoleSpec) -> RoleSpec:
        if role.address.startswith("proposer"):
            return replace(role, spec=replace(role.spec, drafters=[ScriptedDrafter(script)]))
        return replace(role, spec=replace(role.spec, trees=True)) if role.address == SCHEDULER else role

    plan = make_plan(config)
    return Handle(functools.partial(LocalConnection, replace(plan, roles=list(map(changed, plan.roles)))))
