"""The guard that a launched app runs under, from its policy file and the environment."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from hopguard._api.guard import Guard
from hopguard._api.policy_file import RunTable, load_with_run
from hopguard.core.errors import ConfigurationError

STORE = "HOPGUARD_STORE"
_UNREACHED = 1000  # hops allowed with no policy: only a run that never ends gets this far


class LaunchPolicy(NamedTuple):
    guard: Guard
    run: RunTable


def read_policy(path: str | None, mode: str | None, keys: list[str]) -> LaunchPolicy:
    """Build the guard. ``mode`` overrides the file's. With no file, it only observes."""
    options = _secrets(keys)
    if path is None:
        return LaunchPolicy(Guard(max_hops=_UNREACHED, mode="observe", **options), RunTable())
    guard, run = load_with_run(Guard, path, {**options, **({"mode": mode} if mode else {})})
    if (run.hosts or run.require_envelope) and not keys:
        raise ConfigurationError(
            f"{path}: run.hosts and run.require_envelope need keys. Set HOPGUARD_KEYS."
        )
    if run.hosts:
        from hopguard.adapters.httpx import parse_hosts

        try:
            parse_hosts(run.hosts)
        except ConfigurationError as error:
            raise ConfigurationError(f"{path}: {error}") from None
    return LaunchPolicy(guard, run)


def _secrets(keys: list[str]) -> dict[str, Any]:
    url = os.environ.get(STORE)
    if not keys:
        if url:
            raise ConfigurationError(f"{STORE} needs keys. Set HOPGUARD_KEYS.")
        return {}
    from hopguard._remote.sealing import Sealer

    try:
        Sealer(keys, None)
    except (ConfigurationError, ImportError) as error:
        raise ConfigurationError(f"HOPGUARD_KEYS: {error}") from None
    return {"keys": keys, "store": _redis(url) if url else None}


def _redis(url: str) -> Any:
    try:
        import redis

        return redis.Redis.from_url(url, socket_timeout=5)
    except ImportError:
        raise ConfigurationError(f"{STORE} needs a Redis client: pip install redis") from None
    except ValueError:  # its message could show the password
        raise ConfigurationError(f"{STORE} must be a URL such as redis://host:6379/0.") from None
