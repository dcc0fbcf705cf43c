"""How model families write tool calls. The grammar and the reader are both built from these descriptions."""

import secrets
import string
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening call (separator call)* closing`, where a call is `prefix(name) arguments ending`."""

    marker: str  # starts the calls, anywhere in a reply
    openings: tuple[str, ...]  # the usual one first; an empty one counts only at the start of a reply
    before_name: str
    after_name: str
    endings: tuple[str, ...]
    separator: str
    closing: str = ""

    def prefix(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def uses(self, token: str) -> bool:
        parts = (*self.openings, self.before_name, self.after_name, *self.endings, self.separator, self.closing)
        return any(token in part for part in parts)

    def write(self, calls: list[tuple[str, str]]) -> str:
        """The text of (name, arguments) pairs, as the model would write it."""
        written = (self.prefix(name) + arguments + self.endings[0] for name, arguments in calls)
        return self.openings[0] + self.separator.join(written) + self.closing


HERMES = CallFormat(
    marker="<tool_call>",
    openings=("<tool_call>\n", "<tool_call>"),
    before_name='{"name": "',
    after_name='", "arguments": ',
    endings=("}\n</tool_call>", "}</tool_call>"),
    separator="\n<tool_call>\n",
)
LLAMA3 = CallFormat(
    marker="<|python_tag|>",
    openings=("", "<|python_tag|>"),
    before_name='{"name": "',
    after_name='", "parameters": ',
    endings=("}",),
    separator="; ",
)
MISTRAL_LIST = CallFormat(
    marker="[TOOL_CALLS]",
    openings=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
    before_name='{"name": "',
    after_name='", "arguments": ',
    endings=("}",),
    separator=", ",
    closing="]",
)
MISTRAL_ARGS = CallFormat(
    marker="[TOOL_CALLS]",
    openings=("[TOOL_CALLS]",),
    before_name="",
    after_name="[ARGS]",
    endings=("",),
    separator="[TOOL_CALLS]",
)
FORMATS = (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA3)  # Llama 3 last: it has no marker to tell it by


def new_call_id() -> str:
    """Mistral's templates insist on nine letters or digits, and the others take anything."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
