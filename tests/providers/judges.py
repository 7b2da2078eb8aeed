"""Each judge raises if its provider would refuse a list. Nothing is sent anywhere.

A provider's own code checks the shape. The rules on order are those that only its server checks.
"""

from collections import abc
from functools import cache
from itertools import groupby, pairwise, takewhile
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import httpx
from anthropic.types.beta import BetaMessageParam
from botocore.loaders import Loader
from botocore.model import ServiceModel
from botocore.validate import validate_parameters
from google import genai
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import BaseMessage
from langchain_openai import ChatOpenAI
from mistral_common.protocol.instruct.converters import convert_openai_messages
from mistral_common.protocol.instruct.validator import MistralRequestValidatorV13, ValidationMode
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import BaseModel
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict


class Refused(Exception):
    pass


def need(condition, rule):
    if not condition:
        raise Refused(rule)


def plain(value):
    """What an SDK sends for its own objects."""
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


@cache
def fields_of(typed_dict):
    hints = get_type_hints(typed_dict, include_extras=True)
    return hints, {key for key, hint in hints.items() if get_origin(hint) is Required}


def fits(value, hint):
    """Check against an SDK's type. Pydantic would pass stray keys, and never read an Iterable."""
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, Annotated):
        return fits(value, args[0])
    if origin in (Union, UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is Literal:
        return value in args
    if origin in (list, abc.Iterable, abc.Sequence):
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    if is_typeddict(hint):
        hints, required = fields_of(hint)
        keys_fit = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return keys_fit and all(fits(item, hints[key]) for key, item in value.items())
    return hint is Any or isinstance(value, origin or hint)


def typed(messages, hint):
    need(messages, "the list is empty")
    for message in (messages := plain(messages)):
        need(fits(message, hint), f"not of the SDK's type: {message}")
    return messages


def paired(turns):
    """Each turn is the IDs that it answers, and then the IDs that it calls."""
    for (_, calls), (results, _) in pairwise([([], []), *turns, ([], [])]):
        need(sorted(calls) == sorted(results), "results must come straight after their calls")


def openai_chat(messages):
    messages, turns = typed(messages, ChatCompletionMessageParam), []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            turns.append(([message["tool_call_id"] for message in run], []))
            continue
        for message in run:
            need(message.get("content") or message.get("tool_calls"), "a message is empty")
            need(message.get("tool_calls") != [], "a list of calls is empty")
            turns.append(([], [call["id"] for call in message.get("tool_calls", ())]))
    paired(turns)
    need(messages[-1]["role"] != "assistant", "the list ends on the assistant")


def mistral(messages):
    openai_chat(messages)
    validator = MistralRequestValidatorV13(ValidationMode.serving)
    validator.validate_messages(convert_openai_messages(plain(messages)))


def openai_responses(items):
    items = typed(items, ResponseInputItemParam)
    waiting, reasoned = set(), set()
    for item, following in pairwise([*items, {}]):
        label, (_, _, source) = item.get("type"), item.get("id", "").partition(".")
        need(item.get("content") != [], "a message is empty")
        need(not source.startswith("rs_") or source in reasoned, "an item lacks its reasoning")
        if label == "reasoning":
            reasoned.add(item["id"])
            need(following.get("id") == f"msg_0.{item['id']}", "reasoning lacks its follower")
        elif label == "function_call":
            waiting.add(item["call_id"])
        elif label == "function_call_output":
            need(item["call_id"] in waiting, "a result lacks its call")
            waiting.remove(item["call_id"])
    need(not waiting, "a call lacks its result")
    need(items[-1].get("role") != "assistant", "the list ends on the assistant")


def anthropic(messages):
    messages, turns = typed(messages, BetaMessageParam), []
    need(all(message["content"] for message in messages), "a message is empty")
    need(all(message["role"] != "system" for message in messages), "the system prompt goes apart")
    for role, run in groupby(messages, lambda message: message["role"]):  # the API joins them
        blocks = [block for message in run for block in blocks_of(message)]
        labels = [block["type"] for block in blocks]
        need(turns or role == "user" or labels[0] == "compaction", "the user must start")
        need(labels[-1] != "thinking", "a message ends on a thinking block")
        need("compaction" not in labels[1:], "a compaction block must come first")
        need(all(block.get("text", "x").strip() for block in blocks), "a text is blank")
        results = list(takewhile(lambda block: block["type"] == "tool_result", blocks))
        need(len(results) == labels.count("tool_result"), "results must come first")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        turns.append(([block["tool_use_id"] for block in results], calls))
    paired(turns)
    need(messages[-1]["role"] == "user", "the list ends on the assistant")


def blocks_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@cache
def gemini_client():
    http = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json={})))
    options = genai.types.HttpOptions(base_url="http://gemini.invalid", httpx_client=http)
    return genai.Client(api_key="made-up", vertexai=False, http_options=options)


def gemini(contents):
    gemini_client().models.generate_content(model="m", contents=contents)
    turns, before = [], None
    for content in plain(contents):
        parts = content["parts"]
        need(parts and all(part.get("text") != "" for part in parts), "a message is empty")
        need(content["role"] in ("user", "model"), "no such role")
        results, calls = (
            [part[key]["name"] for part in parts if key in part]
            for key in ("function_response", "function_call")
        )
        need(not calls or before == "user", "a call must follow a turn of the user's")
        turns.append((results, calls))
        before = content["role"]
    paired(turns)
    need(before == "user", "the list ends on the model")


@cache
def converse():
    service = ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2"))
    return service.operation_model("Converse").input_shape


def bedrock(messages):
    validate_parameters({"modelId": "m", "messages": messages}, converse())
    roles = [message["role"] for message in messages]
    need(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles must alternate")
    turns = []
    for message in messages:
        blocks = message["content"]
        keys = [key for block in blocks for key in block]
        need(keys and all(block.get("text") != "" for block in blocks), "a message is empty")
        for one, other in pairwise(["cachePoint", *keys]):
            need(not one == other == "cachePoint", "a cache point has nothing before it")
        need(keys[-1] != "reasoningContent", "a message ends on a thinking block")
        results, calls = (
            [block[key]["toolUseId"] for block in blocks if key in block]
            for key in ("toolResult", "toolUse")
        )
        need(set(keys[: len(results)]) <= {"toolResult"}, "results must come first")
        turns.append((results, calls))
    paired(turns)


@cache
def langchain_model(cls, **options):
    return cls(model="m", api_key="made-up", base_url="http://model.invalid", **options)


def payload(messages, cls, **options):
    """What LangChain's own client would send."""
    need(all(isinstance(message, BaseMessage) for message in messages), "not LangChain's class")
    return langchain_model(cls, **options)._get_request_payload(messages)


def langchain_chat(messages):
    openai_chat(payload(messages, ChatOpenAI)["messages"])


def langchain_anthropic(messages):
    anthropic(payload(messages, ChatAnthropic, max_tokens=9)["messages"])


def langchain_responses(messages):
    items = payload(messages, ChatOpenAI, use_responses_api=True)["input"]
    # It leaves out a status and a detail, which the SDK's types ask for and the API doesn't.
    for item in items:
        if item.get("role") == "assistant":
            item.update(status="completed", id=item.get("id", "new"))
        for part in item["content"] if isinstance(item.get("content"), list) else ():
            if part["type"] == "input_image":
                part.setdefault("detail", "auto")
    openai_responses(items)
