from tests.api.conftest import llm, model

__all__ = ["llm", "model"]
