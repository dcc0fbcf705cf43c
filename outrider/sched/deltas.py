"""Workers keep disposable copies of requests. The scheduler sends each worker only what its copy lacks."""

from collections.abc import Iterable

from outrider.protocol.messages import NewRequestData, RequestUpdate
from outrider.sched.request import Request


class RequestDeltas:
    """What one worker has been told."""

    def __init__(self, with_grammar: bool) -> None:
        self._with_grammar = with_grammar
        self._num_tokens: dict[int, int] = {}
        self._blocks: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self._num_tokens)

    def __contains__(self, request: Request) -> bool:
        return request.key in self._num_tokens

    def update(self, request: Request) -> RequestUpdate:
        new_request = None
        if request not in self:
            grammar = request.grammar.serialized if self._with_grammar and request.grammar else None
            new_request = NewRequestData(
                request.spec.sampling, len(request.spec.prompt), request.spec.cache_salt, grammar
            )
        new_tokens = request.tokens[self._num_tokens.get(request.key, 0) :]
        self._num_tokens[request.key] = len(request.tokens)
        return RequestUpdate(request.key, new_tokens, new_request)

    def update_blocks(self, request: Request) -> tuple[int, list[int]]:
        """How many of the blocks that the worker knows still stand, and those that follow them."""
        known, blocks = self._blocks.get(request.key, []), request.blocks
        num_kept = min(len(known), len(blocks))
        if known[:num_kept] != blocks[:num_kept]:
            num_kept = next(index for index in range(num_kept) if known[index] != blocks[index])
        self._blocks[request.key] = blocks.copy()
        return num_kept, blocks[num_kept:]

    def forget(self, requests: Iterable[Request]) -> list[RequestUpdate]:
        """The last updates of those that the worker knows."""
        updates = [self.update(request) for request in requests if request in self]
        for update in updates:
            del self._num_tokens[update.key]
            self._blocks.pop(update.key, None)
        return updates
