"""Chat templating, tool calls and reasoning, shared by the Python API, the server and batch jobs."""

from outrider.chat.reader import ReplyReader
from outrider.chat.reasoning import reasoning_in
from outrider.chat.renderer import ChatRenderer, RenderedChat
from outrider.chat.request import Chat

__all__ = ["Chat", "ChatRenderer", "RenderedChat", "ReplyReader", "reasoning_in"]
