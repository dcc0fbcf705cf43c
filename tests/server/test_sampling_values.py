"""The values that mean something special to vLLM, and logprobs beside an echoed text."""

import json
import shutil

import numpy as np
import pytest
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from outrider import LLM, SamplingParams
from outrider.errors import InvalidRequestError
from outrider.sampling.sample import DeviceLogits, SamplingMetadata, sample
from outrider.server.app import create_app
from tests.server.support import ENGINE, MESSAGES, events
from tests.support.tiny import VOCAB_SIZE, hf_logits, load_hf_model

TEXT = "Row 7\nhas 20 seats"


def complete(http, **fields):
    body = {"prompt": [5, 6, 7], "ignore_eos": True, "return_token_ids": True} | fields
    return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]


def test_a_seed_of_minus_one_is_no_seed(http):
    assert complete(http, seed=-1, max_tokens=40)["token_ids"] != complete(http, seed=-1, max_tokens=40)["token_ids"]
    assert complete(http, seed=-2)["token_ids"] == complete(http, seed=-2)["token_ids"]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 2**40}, {"top_k": 0}),
        ({"logprobs": True}, {"logprobs": 1}),
        ({"logit_bias": {"8": 1000, "9": 101}}, {"logit_bias": {"8": 100, "9": 100}}),
        ({"stop": [], "stop_token_ids": [], "logit_bias": {}}, {}),
        (dict.fromkeys(sorted(SamplingParams.model_fields.keys() - {"seed", "ignore_eos"})), {}),
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_values_that_mean_the_same(http, given, meant):
    assert complete(http, seed=1, **given) == complete(http, seed=1, **meant)


def test_a_tiny_temperature_is_raised_and_zero_is_kept():
    assert [SamplingParams(temperature=value).temperature for value in (0, 1e-9, 0.005, 0.02)] == [0, 0.01, 0.01, 0.02]


def test_a_handle_does_not_clamp_biases_to_100(llm):
    params = SamplingParams(seed=1, max_tokens=8, logit_bias={7: float("-inf"), 8: 150, 9: 1000})
    assert llm.generate("the", params)[0].outputs[0].token_ids == [9] * 8


def test_prompt_logprobs_of_zero_can_be_sent_with_a_stream(http):
    assert events(http.post("/v1/completions", json={"prompt": "a", "stream": True, "prompt_logprobs": 0}))


def test_logprobs_of_minus_one_cover_the_vocabulary(llm, model, http):
    params = SamplingParams(seed=1, max_tokens=3, ignore_eos=True, logprobs=-1, prompt_logprobs=-1)
    (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params)
    rows = hf_logits(load_hf_model(model), [5, 6, 7, *output.outputs[0].token_ids]).log_softmax(-1)[:-1]
    for entries, row in zip(output.prompt_logprobs[1:] + output.outputs[0].logprobs, rows, strict=True):
        assert [entries[token].logprob for token in range(VOCAB_SIZE)] == pytest.approx(row.tolist(), abs=1e-3)
        by_rank = sorted(entries.values(), key=lambda entry: entry.rank)
        assert [entry.logprob for entry in by_rank] == sorted((entry.logprob for entry in by_rank), reverse=True)
    chat = {"messages": MESSAGES, "logprobs": True, "top_logprobs": -1, "max_tokens": 1}
    (entry,) = http.post("/v1/chat/completions", json=chat).json()["choices"][0]["logprobs"]["content"]
    assert len(entry["top_logprobs"]) == VOCAB_SIZE
    with pytest.raises(InvalidRequestError, match="lower max_tokens"):
        llm.generate("the", SamplingParams(logprobs=-1, max_tokens=None))


def test_a_device_is_not_asked_for_the_whole_vocabulary():
    logits = np.random.default_rng(0).normal(size=(1, 100)).astype(np.float32)

    class OnDevice(DeviceLogits):
        def __array__(self, dtype=None, copy=None):
            return logits

        def wait(self):
            pass

        def sample(self, metadata, vocab_size):
            assert [meta.num_top_logprobs for meta in metadata] == [0, 2]
            return sample(logits, metadata, vocab_size)

    metadata = [SamplingMetadata(0, None, scored_tokens=[3], num_top_logprobs=count) for count in (100, 2)]
    outputs = sample(OnDevice(), metadata)
    best_first = sorted(range(100), key=lambda token: -logits[0, token])
    found = [[entry.token for entry in outputs(number).top_logprobs] for number in (0, 1)]
    assert found == [best_first, best_first[:2]]


@pytest.fixture(scope="module")
def sentencepiece(model, tmp_path_factory):
    """A server whose tokenizer is built like Llama 2's: a BOS, a space before the text, and bytes to fall back on."""
    pieces = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"Rowhaset720", "▁R", "▁s"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "R"), ("▁", "s")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = shutil.copytree(model, tmp_path_factory.mktemp("sentencepiece") / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    with LLM(str(folder), **ENGINE) as llm:
        yield TestClient(create_app(llm), "http://localhost"), vocabulary


@pytest.mark.parametrize("text", [TEXT, "7 seats", " Row"])
@pytest.mark.parametrize("way", ["text", "no BOS", "ids", "ids with BOS", "stream"])
def test_echoed_tokens_and_offsets_fit_the_text(sentencepiece, text, way):
    http, vocabulary = sentencepiece
    body = {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": 3, "logit_bias": {vocabulary["▁s"]: 100}}
    body["add_special_tokens"] = way not in ("no BOS", "ids")
    if way.startswith("ids"):
        fields = {"prompt": text, "add_special_tokens": body["add_special_tokens"]}
        body["prompt"] = http.post("/tokenize", json=fields).json()["tokens"]
    response = http.post("/v1/completions", content=json.dumps(body | {"stream": way == "stream"}))
    choices = [reply["choices"][0] for reply in (events(response) if way == "stream" else [response.json()])]
    whole = "".join(choice["text"] for choice in choices)
    tokens, offsets, logprobs, tops = (
        [item for choice in choices for item in choice["logprobs"][key]]
        for key in ("tokens", "text_offset", "token_logprobs", "top_logprobs")
    )
    assert way.startswith("ids") or (whole, offsets[-3]) == (text + " s s s", len(text))
    assert "".join(tokens) == whole
    assert offsets == [len("".join(tokens[:place])) for place in range(len(tokens))]
    assert [top[token] for top, token in zip(tops[1:], tokens[1:], strict=True)] == logprobs[1:]


def test_a_skipped_special_token_takes_no_room_in_the_text(sentencepiece):
    choice = complete(sentencepiece[0], prompt=TEXT, echo=True, logprobs=0, max_tokens=2, logit_bias={"1": 100})
    assert (choice["text"], choice["logprobs"]["text_offset"][-2:]) == (TEXT, [18, 18])


def test_a_tokenized_chat_gets_a_bos_only_if_asked(sentencepiece):
    without, added = (
        sentencepiece[0].post("/tokenize", json={"messages": MESSAGES, "add_special_tokens": adds}).json()["tokens"]
        for adds in (None, True)
    )
    assert added == [sentencepiece[1]["<s>"], *without]
