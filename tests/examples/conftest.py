from tests.docs.conftest import llm, origin, start_tiny, tiny_outrider

__all__ = ["llm", "origin", "start_tiny", "tiny_outrider"]
