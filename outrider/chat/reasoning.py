"""Whether a reply starts inside a reasoning block."""

import re
from typing import Literal

from outrider.chat.request import Chat
from outrider.text.reasoning import THINK_END, THINK_START, Reasoning

_BLOCK_OR_TURN_END = re.compile(rf"{THINK_END}|<[|\uff5c]|\[/INST\]|<end_of_turn>")


def reasoning_in(prompt_text: str) -> Literal["none", "open"]:
    """A `<think>` in the middle of a sentence, or in an earlier turn, is only a mention of the marker."""
    before, marker, after = prompt_text.rpartition(THINK_START)
    if not marker or _BLOCK_OR_TURN_END.search(after):
        return "none"
    starts_a_turn = not before or before.endswith(("\n", ">", "]"))
    return "open" if starts_a_turn or not after.strip() else "none"


def reasoning_of_chat(chat: Chat, prompt_text: str, model_reasons: bool) -> Reasoning:
    """Only the reply's own turn counts, so that markers in a user's text stay text."""
    ending = prompt_text.rstrip()
    if ending.endswith(THINK_START):
        return "open"
    if chat.continue_final_message and (begun := chat.messages[-1]["content"].strip()):
        return reasoning_in(begun)
    return "optional" if model_reasons and not ending.endswith(THINK_END) else "none"
