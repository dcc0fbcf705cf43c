import json
import subprocess
import sys
from datetime import datetime

import pytest
from transformers import PreTrainedTokenizerFast

from outrider.chat import Chat, ReplyReader, reasoning_in
from outrider.errors import InvalidRequestError
from outrider.outputs import Delta
from outrider.sampling_params import SamplingParams
from tests.chat.support import (
    PLAIN,
    QUESTION,
    SPECIAL_TOKENS,
    TEMPLATES,
    TOOLS,
    render,
    renderer_for,
    template_with,
    tokenizer_with,
    written,
)

OSLO = {"city": "Oslo"}


def history(arguments, call_id="abcdef123"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": "Wet {{ 1 + 1 }}", "tool_call_id": call_id},
    ]


def reference(template, messages, **options):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer_with(SPECIAL_TOKENS), bos_token="<s>")
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)


def prompt(template, **fields):
    return renderer_for(template).render(Chat(**{"messages": [QUESTION]} | fields), SamplingParams()).text


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral_list", "mistral_args"])
def test_a_prompt_with_tools_equals_transformers(family):
    text = render(family, messages=history(json.dumps(OSLO)), tools=TOOLS, chat_template_kwargs={"prefill": "So"}).text
    assert text == reference(TEMPLATES[family], history(OSLO), tools=TOOLS, add_generation_prompt=True, prefill="So")


@pytest.mark.parametrize(
    "option", [{"add_generation_prompt": True}, {"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_a_prompt_ends_as_in_transformers(option):
    messages = [QUESTION, {"role": "assistant", "content": "It is "}]
    assert prompt(PLAIN, messages=messages, **option) == reference(PLAIN, messages, **option)


def test_developer_is_system_unless_the_template_knows_it():
    messages = [{"role": "developer", "content": "Be brief."}]
    assert prompt(PLAIN, messages=messages).startswith("system: Be brief.")
    assert "developer: Be brief." in prompt(PLAIN + "{% set known = 'developer' %}", messages=messages)


def test_the_tool_use_template_serves_only_requests_with_tools():
    templates = {"default": PLAIN, "tool_use": TEMPLATES["hermes"]}
    assert prompt(templates, tools=TOOLS).startswith("<s>TOOLS")
    assert prompt(templates).startswith("system: Be kind.|")


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        PLAIN + "{% for m in messages if m.role == 'system' %}{{ raise_exception('no system') }}{% endfor %}",
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}",
        template_with("{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>{% endfor %}"),
        template_with("").replace("TOOLS", "<|tool_list_start|>"),
    ],
    ids=["ignores tools", "refuses system", "drops system", "unknown format", "own tool tokens"],
)
def test_no_template_drops_tools_calls_or_results(template):
    text = prompt(template, messages=history(json.dumps(OSLO)), tools=TOOLS)
    assert all(text.count(json.dumps(tool)) == 1 for tool in TOOLS)
    assert written("hermes", ("weather", OSLO)) in text
    assert "<tool_response>\nWet {{ 1 + 1 }}\n</tool_response>" in text


def test_a_template_that_drops_only_calls_shows_the_rest_itself():
    template, (question, turn, result) = template_with(""), history(OSLO)
    as_text = {"role": "assistant", "reasoning_content": "Look it up.", "content": written("hermes", ("weather", OSLO))}
    expected = reference(template, [question, as_text, result], tools=TOOLS, add_generation_prompt=True)
    assert prompt(template, messages=[question, turn, result], tools=TOOLS) == expected


def test_past_calls_in_a_format_that_is_not_read_are_shown_when_none_can_follow():
    template = template_with("{% for c in m.tool_calls %}<function={{ c.function.name }}>{% endfor %}")
    assert prompt(template, messages=history(OSLO)) == reference(template, history(OSLO), add_generation_prompt=True)


def test_describing_tools_leaves_the_default_system_prompt_as_it_is():
    switched = PLAIN.replace("Be kind.", "{{ mood }}")
    assert prompt(switched, tools=TOOLS, chat_template_kwargs={"mood": "Grim."}).startswith("system: Grim.\n\nYou can")
    editing = PLAIN.replace("m.content", "m.content.replace('kind', '')")
    assert prompt(editing, tools=TOOLS).startswith("system: Be kind.|user: You can call")


def test_a_developer_message_joins_the_system_message_before_it():
    system, developer = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
    assert prompt(PLAIN, messages=[system, developer, QUESTION]).startswith("system: A\n\nB|user")
    assert prompt(PLAIN, messages=[system, QUESTION, developer]).startswith("system: A|user: Rain?|system: B|")
    assert prompt(PLAIN, messages=[system, system]).startswith("system: A|system: A|")
    assert prompt(PLAIN + "{# 'developer' #}", messages=[system, developer]).startswith("system: A|developer: B|")
    strict = "{% for m in messages[1:] if m.role in ('system', 'developer') %}{{ raise_exception('no') }}{% endfor %}"
    assert prompt(PLAIN + strict, messages=[system, QUESTION, developer]).startswith("system: A\n\nB|user")


def test_the_date_is_todays_unless_it_is_pinned():
    format_ = "%A %-d %b %Y, %H:%M %%d"
    template = f"  {{% if strftime_now is defined %}}\n{{{{ strftime_now('{format_}') + '!' }}}}{{% endif %}}"
    assert prompt(template, current_date="2031-02-03T04:05") == "Monday 3 Feb 2031, 04:05 %d!"
    assert prompt(template, current_date="2031-02-03") == "Monday 3 Feb 2031, 00:00 %d!"
    assert datetime.now().year <= int(prompt("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_another_servers_call_ids_are_made_to_fit_mistral():
    template = TEMPLATES["mistral_list"] + "{{ messages[1].tool_calls[0].id == messages[2].tool_call_id }}"
    assert prompt(template, messages=history(OSLO, "call_abc123456789"), tools=TOOLS).endswith("True")
    assert "call_abc123456789" in prompt(TEMPLATES["mistral_args"], messages=history(OSLO, "call_abc123456789"))


def test_described_tools_follow_the_system_prompt():
    assert prompt(PLAIN, tools=TOOLS).startswith("system: Be kind.\n\nYou can call")
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert prompt(PLAIN, messages=messages, tools=TOOLS).startswith("system: Be brief.\n\nYou can call")


def test_earlier_calls_are_shown_without_tools_and_the_chat_is_left_alone():
    chat = Chat(messages=[*history(json.dumps(OSLO)), QUESTION])
    before = chat.model_dump()
    text = renderer_for(PLAIN).render(chat, SamplingParams()).text
    assert written("hermes", ("weather", OSLO)) in text
    assert text.endswith("</tool_response>\nRain?|assistant: ")
    assert chat.model_dump() == before


def test_a_call_id_can_be_sent_back_to_mistral():
    reader = ReplyReader(render("mistral_list", tools=TOOLS).syntax)
    (call,) = reader.read(Delta(0, written("mistral_list", ("weather", OSLO)))).tool_calls
    render("mistral_list", messages=history(call.arguments, call.id), tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        ({}, {}, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{% if %}", {}, "template failed"),
        (PLAIN, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "snow"}}}, "snow"),
        (PLAIN, {"tools": TOOLS * 2}, "two tools"),
        (PLAIN, {"tool_choice": "required"}, "needs tools"),
        *[
            (PLAIN, {"chat_template_kwargs": {name: "x"}}, f"cannot set {name}")
            for name in ("chat_template", "messages", "tools", "bos_token")
        ],
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused_with_its_cause(template, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prompt(template, **fields)


def test_params_change_only_where_needed_and_only_in_a_copy():
    params = SamplingParams(seed=3)
    assert render("llama", params).params == render("llama", params, tool_choice="none").params == params
    own = SamplingParams(structured_outputs={"regex": "a"})
    assert render("llama", own, tools=TOOLS, tool_choice="none").params == own
    assert render("hermes", params, tools=TOOLS).params.skip_special_tokens
    changed = render("llama", params, tools=TOOLS).params
    assert not changed.skip_special_tokens
    assert changed.model_fields_set == {"seed", "structured_outputs", "skip_special_tokens"}
    assert params == SamplingParams(seed=3)


def test_described_tools_are_ruled_out_in_words_too():
    texts = [render("plain", messages=history(OSLO), tools=TOOLS, tool_choice=each).text for each in ("auto", "none")]
    assert texts[0].endswith("</tool_response>|assistant: ")
    assert texts[1].endswith("</tool_response>\n\nAnswer in plain text, without calling a tool.|assistant: ")


def continuing(content):
    return {"messages": [QUESTION, {"role": "assistant", "content": content}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "none"),
        ({"thinks": True}, "optional"),
        ({"chat_template_kwargs": {"prefill": "<think>\n"}}, "open"),
        ({"thinks": True, "chat_template_kwargs": {"prefill": "<think>\n\n</think>\n\n"}}, "none"),
        ({"messages": [{"role": "user", "content": "\n<think>"}]}, "none"),
        ({"thinks": True, **continuing("<think>First,")}, "open"),
        ({"thinks": True, **continuing("It is")}, "none"),
    ],
)
def test_reasoning_comes_from_the_rendered_prompt(fields, expected):
    assert render("hermes", **fields).syntax.reasoning == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Q: Rain?\nA: <think>\n", "open"),
        ("<|turn|>assistant\n<think>\nFirst,", "open"),
        ("<think>a</think>", "none"),
        ("What does <think> mean?", "none"),
        ("user\n<think> is a tag<|end|>assistant\n", "none"),
    ],
)
def test_reasoning_in_a_raw_prompt(text, expected):
    assert reasoning_in(text) == expected


def test_importing_and_rendering_stay_light():
    script = """
import sys
import outrider.chat
assert not {"transformers", "torch", "xgrammar"} & sys.modules.keys()
from outrider.chat.template import ChatTemplate
ChatTemplate("x", {}).prompt_of(outrider.chat.Chat(messages=[{"role": "user", "content": ""}]))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
