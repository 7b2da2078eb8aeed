"""What the adapter accepts. This module imports neither the SDK nor FastMCP.

Nothing is patched: only the object that is instrumented changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hopguard import ConfigurationError, Guard
from hopguard.adapters import Adapter


def _is_a(*classes: str) -> Callable[[Any], bool]:
    """Accept instances of ``"package:Class"``. The packages' ASGI apps have their own adapter."""

    def accepts(app: Any) -> bool:
        bases = type(app).__mro__
        return any(f"{b.__module__.partition('.')[0]}:{b.__name__}" in classes for b in bases)

    return accepts


# ADAPTER checks the SDK's version for all three.
CLIENTS = Adapter(
    distribution="mcp",
    home=__package__,
    accepts=_is_a("mcp:Client", "mcp:ClientSession"),
    attach=".clients:attach",
)
SERVERS = Adapter(
    distribution="mcp",
    home=__package__,
    accepts=_is_a("mcp:MCPServer"),
    attach=".sdk_servers:attach",
)
FASTMCP = Adapter(
    distribution="fastmcp",
    tested=">=4.2.10,<4.3",
    home=__package__,
    accepts=_is_a("fastmcp:FastMCP"),
    attach=".fastmcp_servers:attach",
)


def attach(app: Any, guard: Guard, **options: Any) -> Any:
    for adapter in (CLIENTS, SERVERS, FASTMCP):
        if adapter.accepts(app):
            return adapter.instrument(app, guard, **options)
    raise ConfigurationError(
        "Of MCP's objects, hopguard takes a Client, a ClientSession, an MCPServer or a FastMCP "
        f"server, and not a {type(app).__module__}.{type(app).__name__}. For FastMCP's client, "
        "connect it and instrument its `session`."
    )


ADAPTER = Adapter(
    distribution="mcp",
    tested=">=2.4.1,<2.5",
    accepts=_is_a(
        *("mcp:Client", "mcp:ClientSession", "mcp:MCPServer", "fastmcp:FastMCP"),
        *("mcp:Server", "fastmcp:Client"),  # only to say what to instrument in their place
    ),
    attach=attach,
)
