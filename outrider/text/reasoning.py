"""The markers around a model's reasoning."""

from typing import Literal

THINK_START, THINK_END = "<think>", "</think>"
BLANKS = " \t\r\n"  # dropped next to a marker

# "open": the prompt ended inside <think>. "optional": the reply may start with <think>.
Reasoning = Literal["none", "open", "optional"]
