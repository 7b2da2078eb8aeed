"""Each writes one event of a conversation as its provider's messages."""

from anthropic.types import beta
from google.genai import types as genai
from langchain_core import messages as lc
from openai.types import chat, responses

from tests.providers.conversations import Assistant, System, User

PNG = "iVBORw0KGgo="
URL = f"data:image/png;base64,{PNG}"
MARK = {"cache_control": {"type": "ephemeral"}}
ROLES = {System: "system", User: "user"}


def when(condition, *items):
    return list(items) if condition else []


def said(event, picture, label="text", mark=None):
    """A system or a user message, for the APIs whose content is a string or typed parts."""
    pictures = when(getattr(event, "picture", False), picture)
    mark = mark if mark and event.cached else {}
    parts = [*pictures, {"type": label, "text": event.text, **mark}]
    in_parts = pictures or mark or getattr(event, "in_parts", False)
    return [{"role": ROLES[type(event)], "content": parts if in_parts else event.text}]


def openai_chat(event):
    if not isinstance(event, Assistant):
        return said(event, {"type": "image_url", "image_url": {"url": URL}})
    function = {"name": "look", "arguments": "{}"}
    calls = [{"id": id_, "type": "function", "function": function} for id_ in event.ids]
    answer = {"role": "assistant", "content": event.text or None}
    results = [{"role": "tool", "tool_call_id": id_, "content": "42"} for id_ in event.ids]
    return [{**answer, "tool_calls": calls} if calls else answer, *results]


def openai_chat_objects(event):
    first, *rest = openai_chat(event)
    return [chat.ChatCompletionMessage(**first) if isinstance(event, Assistant) else first, *rest]


def openai_responses(event):
    """The ID of an item that came with reasoning names that reasoning, for the judge to check."""
    if not isinstance(event, Assistant):
        picture = {"type": "input_image", "image_url": URL, "detail": "auto"}
        return said(event, picture, "input_text")
    tag = f"{'rs' if event.thinks else 'plain'}_{event.n}"
    text = {"type": "output_text", "text": event.text, "annotations": []}
    message = {"type": "message", "role": "assistant", "status": "completed", "content": [text]}
    call = {"type": "function_call", "name": "look", "arguments": "{}"}
    action = {"type": "search", "query": "orders"}
    search = {"type": "web_search_call", "status": "completed", "action": action}
    output = [
        *when(event.searches, search),
        *when(event.text, message),
        *({**call, "call_id": id_} for id_ in event.ids),
    ]
    return [
        *when(
            event.compacts, {"type": "compaction", "id": f"z{event.n}", "encrypted_content": "x"}
        ),
        *when(event.thinks, {"type": "reasoning", "id": tag, "summary": []}),
        *({**item, "id": f"msg_{place}.{tag}"} for place, item in enumerate(output)),
        *({"type": "function_call_output", "call_id": id_, "output": "42"} for id_ in event.ids),
    ]


def openai_responses_objects(event):
    classes = {
        "reasoning": responses.ResponseReasoningItem,
        "message": responses.ResponseOutputMessage,
        "function_call": responses.ResponseFunctionToolCall,
        "compaction": responses.ResponseCompactionItem,
        "web_search_call": responses.ResponseFunctionWebSearch,
    }
    return [classes.get(item.get("type"), dict)(**item) for item in openai_responses(event)]


def anthropic(event):
    if isinstance(event, System):
        return []
    if isinstance(event, User):
        source = {"type": "base64", "media_type": "image/png", "data": PNG}
        return said(event, {"type": "image", "source": source}, mark=MARK)
    blocks = [
        *when(event.compacts, {"type": "compaction", "content": "So far."}),
        *when(event.thinks, {"type": "thinking", "thinking": "Hm.", "signature": "x"}),
        *when(event.text, {"type": "text", "text": event.text}),
        *({"type": "tool_use", "id": id_, "name": "look", "input": {}} for id_ in event.ids),
    ]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "42"} for id_ in event.ids]
    results += when(event.remark, {"type": "text", "text": event.remark})
    return [
        {"role": "assistant", "content": blocks},
        *when(results, {"role": "user", "content": results}),
    ]


def anthropic_objects(event):
    classes = {
        "compaction": beta.BetaCompactionBlock,
        "thinking": beta.BetaThinkingBlock,
        "text": beta.BetaTextBlock,
        "tool_use": beta.BetaToolUseBlock,
    }
    written = anthropic(event)
    if isinstance(event, Assistant):
        written[0]["content"] = [classes[block["type"]](**block) for block in written[0]["content"]]
    return written


def gemini(event):
    """Its calls have no IDs, and a result names only the function."""
    if isinstance(event, System):
        return []
    if isinstance(event, User):
        picture = {"inline_data": {"mime_type": "image/png", "data": PNG}}
        return [{"role": "user", "parts": [*when(event.picture, picture), {"text": event.text}]}]
    parts = [
        *when(event.thinks, {"text": "Hm.", "thought": True}),
        *when(event.text, {"text": event.text}),
        *({"function_call": {"name": "look", "args": {}}} for _ in event.ids),
    ]
    results = [{"function_response": {"name": "look", "response": {"n": 42}}} for _ in event.ids]
    return [{"role": "model", "parts": parts}, *when(results, {"role": "user", "parts": results})]


def gemini_objects(event):
    written = [genai.Content(**content) for content in gemini(event)]
    if isinstance(event, User) and event.in_parts:
        return [genai.UserContent(written[0].parts)]
    return written


def bedrock(event):
    if isinstance(event, System):
        return []
    mark = when(event.cached, {"cachePoint": {"type": "default"}})
    if isinstance(event, User):
        picture = {"image": {"format": "png", "source": {"bytes": PNG.encode()}}}
        blocks = [*when(event.picture, picture), {"text": event.text}, *mark]
        return [{"role": "user", "content": blocks}]
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}
    blocks = [
        *when(event.thinks, thought),
        *when(event.text, {"text": event.text}),
        *({"toolUse": {"toolUseId": id_, "name": "look", "input": {}}} for id_ in event.ids),
    ]
    results = [{"toolResult": {"toolUseId": id_, "content": [{"text": "42"}]}} for id_ in event.ids]
    results += when(event.remark, {"text": event.remark})
    return [
        {"role": "assistant", "content": blocks},
        *when(results, {"role": "user", "content": [*results, *mark]}),
    ]


def langchain(event, content=None, mark=None):
    if not isinstance(event, Assistant):
        picture = {"type": "image", "base64": PNG, "mime_type": "image/png"}
        return lc.convert_to_messages(said(event, picture, mark=mark))
    calls = [{"id": id_, "name": "look", "args": {}} for id_ in event.ids]
    results = [lc.ToolMessage("42", tool_call_id=id_) for id_ in event.ids]
    return [lc.AIMessage(content or event.text, tool_calls=calls), *results]


def langchain_anthropic(event):
    content = anthropic(event)[0]["content"] if isinstance(event, Assistant) else None
    return langchain(event, content, MARK)


def langchain_responses(event):
    if not isinstance(event, Assistant):
        return langchain(event)
    content = [
        {"type": "text", "text": event.text, "id": item["id"]} if "role" in item else item
        for item in openai_responses(event)
        if item["type"] != "function_call_output"
    ]
    return langchain(event, content)
