"""System and developer messages, merged where a template would drop or refuse them."""

from collections.abc import Callable

from outrider.chat.request import JsonObject

INSTRUCTION_ROLES = ("system", "developer")


def with_instructions_merged(
    messages: list[JsonObject], knows_developer: bool, shows_later: Callable[[str, bool], bool]
) -> list[JsonObject]:
    """`shows_later(role, follows_a_turn)` says if the template shows such a message when it is not the first."""
    instructions: list[JsonObject] = []
    rest: list[JsonObject] = []
    has_turn = has_renamed = False
    for message in messages:
        if message["role"] not in INSTRUCTION_ROLES:
            has_turn = True
            rest.append(message)
            continue
        if message["role"] == "developer" and not knows_developer:
            message, has_renamed = message | {"role": "system"}, True
        opens_chat = not rest and (has_renamed or not instructions)
        (instructions if opens_chat or not shows_later(message["role"], has_turn) else rest).append(message)
    if not instructions:
        return rest
    return [instructions[0] | {"content": paragraphs(*(message["content"] for message in instructions))}, *rest]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
