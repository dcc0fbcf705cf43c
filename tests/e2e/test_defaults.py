"""The shipped defaults, on real models and Ray, with nothing mocked."""

import pytest

from outrider import LLM, SamplingParams
from tests.support.engine import local

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [[{"role": "user", "content": question}] for question in ("Why is the sea salty?", "How do bees find flowers?")]


def chat_replies(llm):
    params = SamplingParams(temperature=0, max_tokens=120, logprobs=0)
    return [llm.chat(chat, params, use_tqdm=False)[0].outputs for chat in CHATS]


@pytest.mark.slow
def test_a_second_choice_in_a_tree_is_accepted_and_changes_no_reply():
    with local(TARGET) as plain:
        expected = chat_replies(plain)
    with LLM(TARGET, speculative_config={"model": DRAFTER}) as llm:
        assert chat_replies(llm) == expected
        assert llm.status()["speculation"]["accepted_branches"] > 0
