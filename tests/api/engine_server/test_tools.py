"""Tools through the engine server, with the official client and a model that follows a script."""

import json

import httpx
import openai
import pytest
import torch

from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import CHAT_TEMPLATE, EOS, tiny_engine, tiny_model, tiny_tokenizer

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = [{"role": "user", "content": "Rain?"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
WEATHER = ("weather", {"city": "Zürich"})
WITH_TOOLS = (
    "{{ mood }}{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


class Scripted:
    """A real model, whose logits are replaced by those of `script` and then an EOS."""

    def __init__(self):
        self.model, self.tokenizer = tiny_model(max_position_embeddings=2048), tiny_tokenizer()
        self.script, self.position = [], 0
        self.model.lm_head.register_forward_hook(self.next_token)

    def next_token(self, head, inputs, logits):
        token = [*self.script[self.position :], EOS][0]
        self.position += 1
        return torch.zeros_like(logits).index_fill(-1, torch.tensor(token), 100)

    def chat(self, script, messages=ASK, *, stream=False, extra=(), **options):
        """Returns the choice, as the official client assembles it if it is streamed."""
        self.script, self.position = self.tokenizer.encode(script, add_special_tokens=False), 0
        asked = {"model": MODEL, "messages": messages, "tools": TOOLS, **options}
        asked["extra_body"] = {"return_token_ids": True, **dict(extra)}
        if not stream:
            reply = self.client.chat.completions.create(**asked)
            self.prompt = self.tokenizer.decode(reply.prompt_token_ids)
            return reply.choices[0]
        with self.client.chat.completions.stream(**asked) as events:
            self.deltas = [event.delta for event in events if event.type == "content.delta"]
            return events.current_completion_snapshot.choices[0]


@pytest.fixture(scope="module")
def running():
    scripted = Scripted()
    engine = tiny_engine(scripted.model, name=MODEL, tokenizer=scripted.tokenizer)
    with engine_server(None, engine=engine) as url, httpx.Client(trust_env=False) as http:
        scripted.client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=http)
        yield scripted


@pytest.fixture
def model(running):
    running.tokenizer.chat_template, running.tokenizer.response_template = CHAT_TEMPLATE, None
    return running


def calls(choice):
    listed = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in listed]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "words", "made"),
    [
        (f'If 1 < 2.\n{CALL}\n<tool_call>{{"name": "time"}}', "If 1 < 2.", [WEATHER, ("time", {})]),
        ('{"name": "weather", "parameters": {"city": "Zürich"}}', "", [WEATHER]),
        (
            "<tool_call>\n<function=weather>\n<parameter=city>\n8001\n</parameter>\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
            "",
            [("weather", {"city": "8001", "days": 3})],
        ),
        ('So <tool_call>{"name": "time",}</tool_call> ', None, []),
        ('<think><tool_call>{"name": "time"}</tool_call></think>No.', None, []),
        ('{"name": "Ana"}', None, []),
    ],
)
def test_calls_come_back_as_calls_and_all_else_as_text(model, stream, script, words, made):
    choice = model.chat(script, stream=stream)
    assert (choice.message.content or "", calls(choice)) == (
        script if words is None else words,
        made,
    )
    assert choice.finish_reason == ("tool_calls" if made else "stop")
    if stream and words:
        assert len(model.deltas) > 3


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_a_template_without_tools_gets_them_as_text(model, template):
    model.tokenizer.chat_template = template
    first = model.chat(CALL)
    assert first.message.content is None
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "Sunny."}
    assert model.chat("No.", [*ASK, first.message, result]).message.content == "No."
    for shown in (*map(json.dumps, TOOLS), CALL, "<tool_response>\nSunny.\n</tool_response>"):
        assert shown in model.prompt


def test_a_template_with_tools_is_given_them_and_its_variables(model):
    model.tokenizer.chat_template = WITH_TOOLS
    first = model.chat(CALL).message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Sunny."}
    model.chat("No.", [*ASK, first, result], extra={"chat_template_kwargs": {"mood": "Calm"}})
    start, call, end = model.prompt.replace("</call>", "<call>").split("<call>")
    assert start == "Calm[tool weather][tool time][user]Rain?[assistant]"
    assert json.loads(call) == {"name": "weather", "arguments": {"city": "Zürich"}}
    assert end == "[tool]Sunny.[assistant]"


def test_the_tokenizers_own_description_of_calls_is_used(model):
    model.tokenizer.chat_template = WITH_TOOLS
    call = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"close": "</s>", "content": "text"}}
    model.tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    for stream in (False, True):
        choice = model.chat('Wait.<call>{"name": "time", "arguments": {}}</call>', stream=stream)
        assert (choice.message.content, calls(choice)) == ("Wait.", [("time", {})])
    assert model.chat('<call>{"name": "ti').message.content == '<call>{"name": "ti'


def test_tool_choice(model):
    opening = '<tool_call>\n{"name": "'
    required = model.chat("x" * len(opening) + CALL.removeprefix(opening), tool_choice="required")
    named = model.chat(
        "x" * CALL.index('"city') + "}}", tool_choice={"function": {"name": "weather"}}
    )
    assert (calls(required), calls(named)) == ([WEATHER], [("weather", {})])
    assert model.chat(CALL, tool_choice="none").message.content == CALL
    assert "weather" not in model.prompt
    assert calls(model.chat(CALL * 2, parallel_tool_calls=False)) == [WEATHER]
    cut = model.chat(CALL * 2, max_tokens=len(CALL) + 5)
    assert (calls(cut), cut.message.content, cut.finish_reason) == ([WEATHER], "<too", "length")


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ({"tools": [{"type": "custom"}]}, "tools.0"),
        ({"tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "as `tools`"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set 'chat_template'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, extra, said):
    with pytest.raises(openai.BadRequestError, match=said):
        model.chat("", extra=extra)
