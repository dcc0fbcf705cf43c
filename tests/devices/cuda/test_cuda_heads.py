import pytest

from tests.support.engine import ids, local, replies
from tests.support.head_layouts import LAYOUTS, publish
from tests.support.heads import assert_follows_equations, favouring, observed


@pytest.mark.parametrize("method", LAYOUTS)
def test_heads_follow_their_equations(tiny_model, tmp_path, monkeypatch, method):
    """The interpreter is slow, so the target takes its turn on it once for each kind of hidden state."""
    for runner in ("runner.ModelRunner", "draft_head.HeadRunner"):
        monkeypatch.setattr(f"outrider.models.{runner}.measure_passes", lambda _: {1: 1.0})
    model = tiny_model(hidden_size=24, intermediate_size=29)
    head = publish(tmp_path, model, method)
    drafting = {"model": head.folder, "method": method, "adaptive": False, "num_speculative_tokens": 2}
    devices = {"device": "cuda", "scorer": {"device": "cuda" if method in ("medusa", "eagle3") else "cpu"}}
    prompt, params = ids([5, 9, 11]), favouring(max_tokens=4)
    with observed() as seen, local(model, speculative_config=drafting, max_model_len=32, **devices) as llm:
        drafted = replies(llm, prompt, params)
    with local(model, max_model_len=32, **devices) as llm:
        assert drafted == replies(llm, prompt, params)
    assert any(path for _, path, _ in seen)
    assert_follows_equations(seen, head)
