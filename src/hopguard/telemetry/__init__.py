"""Turns the ledger's decisions into spans and metrics, and helps to export them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopguard.telemetry._chains.exporter import ChainExporter
    from hopguard.telemetry._processor import AgentSpanProcessor
    from hopguard.telemetry._services import ServicePerAgentExporter
    from hopguard.telemetry._setup import setup

__all__ = ["AgentSpanProcessor", "ChainExporter", "ServicePerAgentExporter", "setup"]

# These import the SDK, which an app that only guards need not load.
_HOMES = {
    "AgentSpanProcessor": "_processor",
    "ChainExporter": "_chains.exporter",
    "ServicePerAgentExporter": "_services",
    "setup": "_setup",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
