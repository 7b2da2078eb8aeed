"""Logging a failure that must not reach the request."""

from __future__ import annotations

import logging
import os
import traceback

from hopguard.telemetry import _names as names

logger = logging.getLogger("hopguard")


def captures_content() -> bool:
    return os.environ.get(names.CAPTURE_CONTENT, "").upper() in ("SPAN_ONLY", "SPAN_AND_EVENT")


def log_failure(what: str, error: BaseException) -> None:
    """Log where it failed. Its message may quote the user, so that is content."""
    if captures_content():
        logger.error("%s failed", what, exc_info=error)
    else:
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s failed with %s:\n%s", what, type(error).__name__, where)
