"""MCP: ``hopguard.instrument`` on a ``Client``, an ``MCPServer`` or a FastMCP server."""

from hopguard.adapters.mcp.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
