"""Looking through the providers that logfire installs."""

from __future__ import annotations


def behind(provider: object) -> object:
    """Return the SDK's provider inside one of logfire's proxies, or else ``provider`` itself."""
    return getattr(provider, "provider", provider)
