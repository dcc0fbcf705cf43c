"""A structured-output constraint, as it is sent."""

from typing import Literal

import msgspec

from outrider.errors import InvalidReplyError
from outrider.text.reasoning import THINK_END, THINK_START, Reasoning

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]


class GrammarSpec(msgspec.Struct, frozen=True):
    kind: Kind
    source: str  # JSON text, except for a regex or a grammar
    reasoning: Reasoning = "none"
    any_whitespace: bool = True
    cache_salt: str | None = None  # so that no tenant can time another's grammars

    def starts_with_reasoning(self, reply: str) -> bool:
        return self.reasoning == "open" or (self.reasoning == "optional" and reply.startswith(THINK_START))

    def answer_in(self, reply: str) -> str:
        if not self.starts_with_reasoning(reply):
            return reply
        _, marker, answer = reply.partition(THINK_END)
        if not marker:
            raise InvalidReplyError(f"the reply ended before {THINK_END}, so it has no answer")
        return answer
