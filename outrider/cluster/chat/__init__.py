"""Chat templating, tool calls and reasoning, shared by every way in."""

from outrider.cluster.chat.reader import ReplyReader
from outrider.cluster.chat.reasoning import reasoning_in
from outrider.cluster.chat.renderer import ChatRenderer, RenderedChat
from outrider.cluster.chat.request import Chat

__all__ = ["Chat", "ChatRenderer", "RenderedChat", "ReplyReader", "reasoning_in"]
