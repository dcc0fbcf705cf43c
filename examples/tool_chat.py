"""Holds a conversation with tools twice: through the `openai` client, and through Pydantic AI.

    pip install openai 'pydantic-ai-slim[openai]'
    outrider serve HuggingFaceTB/SmolLM2-360M-Instruct
    python examples/tool_chat.py http://127.0.0.1:8000/v1

So small a model seldom decides to call a tool, so each turn requires one call and then asks for text. A model that
was trained for tools can be left on the default, `tool_choice="auto"`.
"""

import json
import os
import sys
from typing import Literal, get_args

from openai import OpenAI
from pydantic_ai import Agent, ModelSettings, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

SETTINGS = ModelSettings(temperature=0, max_tokens=120, parallel_tool_calls=False)
QUESTIONS = ["What is the weather in Oslo?", "What is the currency of Lima?"]

City = Literal["Cairo", "Lima", "Oslo"]


def weather(city: City) -> str:
    """Today's weather in a city."""
    return {"Cairo": "Sunny, 31 °C", "Lima": "Cloudy, 19 °C", "Oslo": "Light rain, 9 °C"}[city]


def currency(city: City) -> str:
    """The currency that a city uses."""
    return {"Cairo": "Egyptian pound", "Lima": "Peruvian sol", "Oslo": "Norwegian krone"}[city]


FUNCTIONS = {"weather": weather, "currency": currency}


def with_openai(url: str, api_key: str, model: str) -> None:
    schema = {"type": "object", "properties": {"city": {"enum": get_args(City)}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": name, "description": function.__doc__, "parameters": schema}}
        for name, function in FUNCTIONS.items()
    ]
    client, messages = OpenAI(base_url=url, api_key=api_key), []
    request = {"model": model, "tools": tools, **SETTINGS}
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(messages=messages, tool_choice="required", **request)
        messages.append(reply.choices[0].message)
        [call] = reply.choices[0].message.tool_calls
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        reply = client.chat.completions.create(messages=messages, tool_choice="none", **request)
        messages.append(reply.choices[0].message)
        print(f"> {question}\n[tool: {result}]\n{messages[-1].content}\n")


def with_pydantic_ai(url: str, api_key: str, model: str) -> None:
    def settings(context: RunContext) -> ModelSettings:
        return SETTINGS | {"tool_choice": "required" if context.run_step == 1 else "none"}

    provider, history = OpenAIProvider(base_url=url, api_key=api_key), []
    agent = Agent(OpenAIChatModel(model, provider=provider), tools=[weather, currency], model_settings=settings)
    for question in QUESTIONS:
        run = agent.run_sync(question, message_history=history)
        history = run.all_messages()
        print(f"> {question}\n[tool: {history[-2].parts[0].content}]\n{run.output}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    url, api_key = sys.argv[1], os.environ.get("OUTRIDER_API_KEY", "none")
    [served] = OpenAI(base_url=url, api_key=api_key).models.list()
    for converse in (with_openai, with_pydantic_ai):
        converse(url, api_key, served.id)
