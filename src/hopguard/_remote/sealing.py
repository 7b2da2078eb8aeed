"""Turns a payload into a token that only a holder of the keys can read or make."""

from __future__ import annotations

import base64
import hashlib
import inspect
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hopguard._runtime.config import GuardConfig
from hopguard.core.errors import ConfigurationError, EnvelopeRejected
from hopguard.core.wire.parts import Data

VERSION = 2  # the newest that this release reads
MAX_HEADER = 8000  # leaves room for the name in a header line of 8 KB
MAX_TOKEN = 32_000_000
_PREFIX = re.compile(r"hg([1-9][0-9]{0,5})\.")
_MAKE_KEY = "Make one with cryptography.fernet.Fernet.generate_key()."

CAUSES = {
    "unreadable": "it was altered, cut short or sealed with another key. Every service needs the "
    "sealing key in Guard(keys=[...]).",
    "expired": "it is older than max_age. Check the clocks, or raise max_age.",
    "oversized": "it is longer than any that hopguard sends.",
    "newer": "it is in a newer format than this release reads. Upgrade hopguard here.",
    "gone": "the store no longer holds it. Both sides need the same Guard(store=...).",
    "missing": "there is none, and require_envelope=True. Instrument the sender, list this host "
    "in its `hosts`, and send from inside a request.",
}


class Rejected(Exception):
    """A token can't be trusted. ``cause`` is a key of `CAUSES`."""

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def violation(self, subject: str = "The envelope was rejected") -> EnvelopeRejected:
        return EnvelopeRejected(f"{subject}: {CAUSES.get(self.cause, CAUSES['unreadable'])}")


class StoreUnavailable(ConnectionError):
    """The store of large envelopes did not answer. Nobody has tampered with anything."""


class Opened(NamedTuple):
    data: Data
    key: int  # the index in `keys` of the key that opened it


class Sealer:
    """A guard's keys, and its store for envelopes that don't fit in a header."""

    def __init__(self, keys: Sequence[str | bytes], store: Any) -> None:
        try:
            from cryptography.fernet import Fernet
        except ImportError:
            raise ConfigurationError(
                "`keys` needs the package cryptography: install hopguard's extra `remote`."
            ) from None
        if not isinstance(keys, (list, tuple)) or not keys:
            raise ConfigurationError(f"`keys` must be a list of keys, newest first. {_MAKE_KEY}")
        self._keys = []
        for index, key in enumerate(keys):
            try:
                self._keys.append(Fernet(key))
            except (TypeError, ValueError):
                raise ConfigurationError(f"`keys[{index}]` is no Fernet key. {_MAKE_KEY}") from None
        if store is not None and not _is_store(store):
            raise ConfigurationError(
                f"`store` must be a synchronous Redis client, such as redis.Redis(), not a "
                f"{type(store).__module__}.{type(store).__name__}."
            )
        self._store = store
        self.has_store = store is not None

    def seal(self, kind: str, data: Data, *, at: float = 0, key: int = 0) -> str:
        """Encrypt ``data`` into a token. Its age counts from ``at``, if that is later than now."""
        payload = {"v": data["v"], "kind": kind, **data}
        text = json.dumps(payload, ensure_ascii=False, separators=(",", ":"))
        plain = text.encode("utf-8", "surrogatepass")
        sealed = self._keys[key].encrypt_at_time(plain, int(max(at, time.time())))
        if len(token := f"hg{data['v']}.{sealed.decode()}") > MAX_TOKEN:
            raise ValueError(f"An envelope may have at most {MAX_TOKEN:,} characters.")
        return token

    def shorten(self, token: str, version: int, keep: float, *, at: float = 0, key: int = 0) -> str:
        """Store a token for ``keep`` seconds from ``at``, and return a reference to it."""
        if self._store is None:
            raise ConfigurationError(
                f"This envelope has {len(token):,} characters, and a header takes {MAX_HEADER:,}. "
                "Give the guards on both sides one store: Guard(store=redis.Redis(...))."
            )
        digest = digest_of(token)
        seconds = math.ceil(keep + max(at - time.time(), 0))
        self.ask("set", f"hopguard:{digest}", token, ex=seconds)
        return self.seal("reference", {"v": version, "sha256": digest}, at=at, key=key)

    def open(self, token: object, max_age: float, limit: int) -> Opened:
        """Return what a token holds, which may be a reference, or raise `Rejected`."""
        from cryptography.fernet import InvalidToken

        sealed = _sealed_part(token, limit)
        for index, key in enumerate(self._keys):
            try:
                plain = key.decrypt(sealed)
            except InvalidToken:
                continue
            if time.time() - key.extract_timestamp(sealed) > max_age + 1:  # dates are whole seconds
                raise Rejected("expired")
            return Opened(_payload(plain), index)
        raise Rejected("unreadable")

    def fetch(self, reference: Opened) -> Opened:
        if self._store is None:
            raise Rejected("gone")
        digest = reference.data["sha256"]
        token = self.ask("get", f"hopguard:{digest}")
        if token is None:
            raise Rejected("gone")
        token = _as_text(token)
        if digest_of(token) != digest:  # or one user's envelope could be swapped for another's
            raise Rejected("unreadable")
        return self.open(token, math.inf, MAX_TOKEN)

    def ask(self, command: str, *args: Any, **options: Any) -> Any:
        try:
            return getattr(self._store, command)(*args, **options)
        except Exception as error:
            raise StoreUnavailable(
                f"Guard(store=...) failed to {command} a pause, or an envelope that is too big for "
                f"a header ({type(error).__name__}). Check that Redis is up."
            ) from error


_SEALERS: WeakKeyDictionary[GuardConfig, Sealer] = WeakKeyDictionary()


def give_keys(config: GuardConfig, keys: Sequence[str | bytes], store: Any) -> None:
    _SEALERS[config] = Sealer(keys, store)


def has_keys(config: GuardConfig) -> bool:
    return config in _SEALERS


def sealer_of(config: GuardConfig) -> Sealer:
    if config not in _SEALERS:
        raise ConfigurationError(
            "A request can leave its process only if the guard has keys: Guard(keys=[key]). "
            "Make one with cryptography.fernet.Fernet.generate_key(), and give it to both sides."
        )
    return _SEALERS[config]


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _is_store(store: Any) -> bool:
    # redis.asyncio's `get` and `set` look synchronous. Only `execute_command` shows that they
    # aren't.
    methods = [getattr(store, name, None) for name in ("get", "set", "execute_command")]
    return all(map(callable, methods[:2])) and not any(map(inspect.iscoroutinefunction, methods))


def _as_text(token: Any) -> Any:
    return token.decode("latin-1") if isinstance(token, bytes) else token


def _sealed_part(given: object, limit: int) -> str:
    token = _as_text(given)
    if not isinstance(token, str):
        raise Rejected("unreadable")
    if len(token := token.strip()) > limit:
        raise Rejected("oversized")
    if not (prefix := _PREFIX.match(token)):
        raise Rejected("unreadable")
    if int(prefix[1]) > VERSION:
        raise Rejected("newer")
    sealed = token[prefix.end() :]
    try:
        # Base64 skips stray characters and spare bits, so Fernet alone would miss such edits.
        if base64.urlsafe_b64encode(base64.urlsafe_b64decode(sealed)).decode() == sealed:
            return sealed
    except ValueError:
        pass
    raise Rejected("unreadable")


def _payload(plain: bytes) -> Data:
    """Parse a decrypted payload, or reject it: the app may seal other things with the same key."""
    try:
        data: Data = json.loads(plain.decode("utf-8", "surrogatepass"))
        newer, _ = data["v"] > VERSION, data["kind"]
    except (ValueError, KeyError, TypeError):
        raise Rejected("unreadable") from None
    if newer:
        raise Rejected("newer")
    return data
