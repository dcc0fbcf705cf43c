from tests.server.conftest import llm, model

__all__ = ["llm", "model"]
