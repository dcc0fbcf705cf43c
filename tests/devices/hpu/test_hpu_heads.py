import pytest

from tests.support.engine import local, random_prompt, replies
from tests.support.head_layouts import LAYOUTS, publish
from tests.support.heads import draft_and_check, favouring
from tests.support.vendors import FEW_BUCKETS

_ROLE = {"device_options": FEW_BUCKETS | {"batch_buckets": [2]}}
OPTIONS = {"device": "hpu", "scorer": _ROLE, "proposer": _ROLE, "max_model_len": 48, "max_num_batched_tokens": 16}
PROMPTS = [random_prompt(21), random_prompt(3)]


@pytest.mark.parametrize("method", LAYOUTS)
def test_heads_follow_their_equations(tiny_model, tmp_path, method):
    head, params = publish(tmp_path, tiny_model(), method), favouring(max_tokens=6, logprobs=None)
    _, status = draft_and_check(tiny_model(), head, method, PROMPTS, params, **OPTIONS)
    assert status["speculation"]["accepted_tokens"]


def test_drafting_builds_no_new_shape(tiny_model, tmp_path, card):
    drafting = {"model": publish(tmp_path, tiny_model(), "eagle3").folder, "adaptive": False}
    with local(tiny_model(), speculative_config=drafting, **OPTIONS) as llm:
        built = card.built.copy()
        replies(llm, PROMPTS, favouring(max_tokens=6))
        assert llm.status()["speculation"]["by_source"]["eagle3"]["drafted"]
    assert card.built == built
