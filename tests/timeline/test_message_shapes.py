"""Every stored shape of a message is read into one form."""

import random

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage, message_to_dict
from langchain_openai import ChatOpenAI

from forkpoint.codec import freeze
from forkpoint.timeline import image_view
from forkpoint.timeline.messages import read_message
from support.fake_openai import Call, FakeOpenAI, Thought

ASKED = [{"role": "user", "content": "hi"}]
THOUGHT, SAID = ("thinking", None, "Hm."), ("text", None, "One moment.")
CALL, RAW_CALL = ("call", "find", {"n": 1}), ("call", "find", '{"n": 1}')


def blocks(value):
    image = freeze(value, "the value")
    found = read_message(image).blocks
    for block in found:
        assert not block.body or image_view.descend(image, block.path) == block.body
    return [(block.kind, block.name, block.body) for block in found]


@pytest.fixture(scope="module")
def server():
    def script(request):
        if request["model"] == "broken":
            return Call("find", '{"n": 1')
        return [Thought("Hm."), "One moment.", Call("find", {"n": 1})]

    with FakeOpenAI(script) as fake:
        yield fake


def chat(server, api, model="m", **settings):
    settings |= {"model": model, "api_key": "k"}
    if api == "anthropic":
        return ChatAnthropic(base_url=server.url.removesuffix("/v1"), max_tokens=9, **settings)
    return ChatOpenAI(base_url=server.url, use_responses_api=api == "responses", **settings)


@pytest.mark.filterwarnings("ignore:Received unexpected tool content block")
@pytest.mark.parametrize("version", ["v0", "v1"])
@pytest.mark.parametrize("api", ["completions", "responses", "anthropic"])
def test_a_reply_through_langchain(server, api, version):
    model = chat(server, api, output_version=version)
    reply, expected = model.invoke("hi"), [THOUGHT] * (api != "completions") + [SAID, CALL]
    for form in (reply, reply.model_dump(), message_to_dict(reply)):
        assert blocks(form) == expected
    first, *rest = model.stream("hi")
    assert [block for block in blocks(sum(rest, first)) if block[2]] == [SAID, CALL]


@pytest.mark.parametrize("api", ["completions", "responses"])
def test_arguments_that_are_not_json(server, api):
    reply = chat(server, api, "broken").invoke("hi")
    assert [block for block in blocks(reply) if block[2]] == [("invalid_call", "find", '{"n": 1')]
    assert read_message(freeze(reply, "it")).blocks[-1].note


def test_a_reply_from_the_providers_own_packages(server):
    with openai.OpenAI(base_url=server.url, api_key="k") as client:
        said = client.chat.completions.create(model="m", messages=ASKED).choices[0].message
        items = client.responses.create(model="m", input=ASKED).output
    with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="k") as client:
        reply = client.messages.create(model="m", max_tokens=9, messages=ASKED)
    assert blocks(said) == blocks(said.model_dump()) == [THOUGHT, SAID, RAW_CALL]
    for forms in (items, [item.model_dump() for item in items]):
        assert [block for item in forms for block in blocks(item)] == [THOUGHT, SAID, RAW_CALL]
    assert blocks(reply) == blocks(reply.model_dump()) == [THOUGHT, SAID, CALL]
    assert blocks({"role": "assistant", "content": reply.content}) == [THOUGHT, SAID, CALL]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (("user", "hi"), [("text", None, "hi")]),
        ({"role": "assistant"}, []),
        ({"role": "assistant", "refusal": "No."}, [("refusal", None, "No.")]),
        (
            {"role": "assistant", "function_call": {"name": "find", "arguments": '{"n": 1}'}},
            [RAW_CALL],
        ),
        ({"type": "function_call_output", "call_id": "1", "output": "ok"}, [("text", None, "ok")]),
        ({"role": "user", "content": [{"type": "new"}]}, [("other", "new", {"type": "new"})]),
        ({"role": "user", "content": 5, "at": 7}, [("other", None, 5), ("other", "at", 7)]),
        (RemoveMessage("m1"), [("other", "id", "m1")]),
    ],
)
def test_other_shapes(value, expected):
    assert blocks(value) == expected


@pytest.mark.parametrize(
    "value", [{"role": "user", "email": "a@b"}, {"content": "x"}, ("a", "b"), "hi", {}, ["ai", "x"]]
)
def test_other_values_are_not_messages(value):
    assert read_message(freeze(value, "it")) is None


def test_results_name_their_call_and_their_failure():
    picture = {"type": "image", "source": {"media_type": "image/png", "data": "A" * 2000}}
    content = [{"type": "text", "text": "down"}, picture]
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": content}
    first, second = read_message({"role": "user", "content": [result]}).blocks
    assert (first.kind, first.body, first.call_id, first.failed) == ("result", "down", "1", True)
    assert (second.name, second.note) == ("image", "image/png, 2,000 characters of data")
    whole = read_message(freeze(ToolMessage("down", tool_call_id="1", status="error"), "it"))
    assert (whole.voice, whole.call_id, whole.failed) == ("tool", "1", True)


def test_a_preview_has_the_words_and_the_calls():
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi"}]
    message = AIMessage(content, tool_calls=[{"name": "find", "args": {"n": 1}, "id": "1"}])
    assert image_view.preview(freeze(message, "it")) == "AIMessage: 'Hi' find({'n': 1})"


def test_malformed_messages_never_raise():
    keys = "type content text tool_calls function args output summary source data reasoning name"
    kinds = "text tool_use tool_result reasoning image_url function_call_output ai refusal"
    rng = random.Random(1)

    def value(depth):
        shape = rng.randrange(4) if depth else 0
        if shape == 0:
            return rng.choice([None, 1, "", b"x", (1,), {1}, *kinds.split()])
        if shape == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        fields = {key: value(depth - 1) for key in rng.sample(keys.split(), 3)}
        return {"type": rng.choice(kinds.split()), **fields}

    for _ in range(2000):
        keys_used = ("content", "tool_calls", "additional_kwargs", "function_call")
        blocks({"role": "assistant", **{key: value(3) for key in keys_used}})
