"""What a model call leaves to its provider: tools that run there, and history kept there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from hopguard.adapters import HostedTool

Offered = Iterator[HostedTool | Mapping[str, Any]]
_FIELDS = ("mcp_servers", "web_search_options", "search_parameters", "extra_body")


def options_of(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a model's options with one call's. The call's win, and ``extra_body`` beats both."""
    options = {name: getattr(model, name, None) for name in _FIELDS}
    options |= {**_mapping(getattr(model, "model_kwargs", None)), **given}
    return options | _mapping(options["extra_body"])


def offered(options: Mapping[str, Any]) -> Offered:
    """Yield the call's ``tools``, and those that another option switches on."""
    yield from _listed(options.get("tools"))
    for server in map(_mapping, options["mcp_servers"] or ()):
        limits = _mapping(server.get("tool_configuration"))
        if limits.get("enabled") is False:
            continue
        if allowed := limits.get("allowed_tools"):
            yield from map(HostedTool, allowed)
        else:
            yield HostedTool(str(server.get("name") or "mcp"), ("mcp", "mcp_servers"))
    if options["web_search_options"] is not None:  # even an empty dict switches the search on
        yield HostedTool("web_search", ("web_search_options",))
    search = options["search_parameters"]  # xAI's
    if search is not None and _mapping(search).get("mode") != "off":
        yield HostedTool("web_search", ("search_parameters",))


def continues_responses(model: Any) -> bool:
    """Whether ``model`` is a ``ChatOpenAI`` that sends only what follows the last response."""
    chained = getattr(model, "use_previous_response_id", None) is True
    return chained and getattr(model, "use_responses_api", None) is not False


def response_id(message: Any) -> str | None:
    found = message.response_metadata.get("id") if isinstance(message, AIMessage) else None
    return found if isinstance(found, str) and found.startswith("resp_") else None


def count_kept(messages: Sequence[Any]) -> int:
    """Return how many leading messages the provider already holds, if `continues_responses`."""
    return max((i + 1 for i, message in enumerate(messages) if response_id(message)), default=0)


def _listed(tools: Any) -> Offered:
    """Yield the tools that may be hosted.

    Skip a LangChain tool, a callable or a JSON Schema, since LangChain sends each as a function.
    """
    for tool in [tools] if isinstance(tools, (str, Mapping, BaseModel)) else tools or ():
        if isinstance(tool, Mapping):
            if tool.get("type") != "object":
                yield tool
        elif isinstance(tool, Runnable) or callable(tool):
            continue
        elif isinstance(tool, BaseModel):  # a definition in the classes of a provider's SDK
            yield tool.model_dump(exclude_none=True)
        elif to_dict := getattr(type(tool), "to_dict", None):  # or as a protocol buffer
            yield to_dict(tool)
        else:
            name = tool if isinstance(tool, str) else getattr(tool, "name", type(tool).__name__)
            yield HostedTool(str(name))


def _mapping(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, (Mapping, BaseModel)) else {}
