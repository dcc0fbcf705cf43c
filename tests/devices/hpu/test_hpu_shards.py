"""A scorer on two stand-in cards, each in its own process."""

import os

import pytest

from outrider.devices.hpu.bridge import Bridge
from outrider.errors import ConfigError
from tests.support.engine import NO_SPECULATION, cheap_drafts, greedy, ids, local, random_prompt, replies
from tests.support.vendors import FEW_BUCKETS

PROMPTS = [random_prompt(21), ids([5, 6, 6, 5, 5])]
# The second reply has only two tokens to choose from, so lookup is often right.
PARAMS = [greedy(max_tokens=16), greedy(max_tokens=16, logit_bias={5: 100, 6: 100})]


@pytest.fixture(autouse=True)
def _two_cards(monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "4,5")
    monkeypatch.setenv("HLS_MODULE_ID", "5")  # left by someone else, and inherited by rank 1
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    monkeypatch.setenv("HCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def on_gaudi(folder, size, **options):
    small = {"max_model_len": 64, "max_num_batched_tokens": 8, "scorer": {"device_options": FEW_BUCKETS}}
    return local(folder, device="hpu", tensor_parallel_size=size, **small, **options)


def tokens_of(llm):
    return [outputs[0].token_ids for outputs, _ in replies(llm, PROMPTS, PARAMS)]


@pytest.mark.parametrize(
    ("mode", "unit", "speculation"),
    [("1", "HPU graphs", {"method": "ngram"}), ("0", "compiled graphs", NO_SPECULATION)],
    ids=["lazy with lookup", "eager without"],
)
def test_two_shards_give_the_tokens_of_one_and_build_nothing_after_warm_up(
    tiny_model, card, monkeypatch, mode, unit, speculation
):
    with on_gaudi(tiny_model(), 1) as whole:
        expected = tokens_of(whole)
    card.forget()
    monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
    with cheap_drafts(), on_gaudi(tiny_model(), 2, speculative_config=speculation) as llm:
        warm = card.built.copy()
        assert tokens_of(llm) == expected
        status = llm.status()
    assert card.built == warm and warm[unit]
    assert card.module == os.environ["HLS_MODULE_ID"] == "4"
    assert status["numeric_class"].endswith("/2 shards")
    assert bool(status["speculation"]["accepted_tokens"]) == (speculation != NO_SPECULATION)


def test_hpu_graphs_are_refused_without_lazy_collectives(tiny_model, monkeypatch):
    monkeypatch.delenv("PT_HPU_ENABLE_LAZY_COLLECTIVES")
    with pytest.raises(ConfigError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES=true"):
        on_gaudi(tiny_model(), 2)


def test_a_process_that_holds_another_card_cannot_be_rank_0(card):
    card.acquire()
    with pytest.raises(ConfigError, match="not yet taken a Gaudi card"):
        Bridge().join(None, 0, 2)
