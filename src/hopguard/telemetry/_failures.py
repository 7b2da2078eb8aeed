"""Logging a failure that must not reach the request."""

from __future__ import annotations

import functools
import logging
import os
import traceback

from hopguard.telemetry import _names as names

logger = logging.getLogger("hopguard")


def captures_content() -> bool:
    return _captures(os.environ.get(names.CAPTURE_CONTENT, ""))


@functools.cache
def _captures(value: str) -> bool:
    """Whether the setting allows text in spans.

    "true" doesn't, because older instrumentation takes that to mean log events.
    """
    mode = value.strip().upper()
    if mode in ("SPAN_ONLY", "SPAN_AND_EVENT"):
        return True
    if mode not in ("", "FALSE", "NO_CONTENT", "EVENT_ONLY"):
        logger.warning(
            "%s is %r, so hopguard records no content. Set it to SPAN_ONLY or SPAN_AND_EVENT to "
            "put users' text in spans, or to NO_CONTENT or EVENT_ONLY to keep it out.",
            *(names.CAPTURE_CONTENT, value),
        )
    return False


def log_failure(what: str, error: BaseException) -> None:
    """Log where it failed. The message may quote the user, so log it only if content is on."""
    if captures_content():
        logger.error("%s failed", what, exc_info=error)
    else:
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s failed with %s:\n%s", what, type(error).__name__, where)
