"""Reads traces from Jaeger's query API.

Version 3 of the API is the documented one, and both Jaeger 1 and Jaeger 2 serve it.
"""

from __future__ import annotations

import base64
import io
import json
import re
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from hopguard.cli._errors import CommandError
from hopguard.cli._formats import read_spans
from hopguard.telemetry import _names as names
from hopguard.telemetry._chains.chain import Span

TIMEOUT = 60  # seconds of silence from the server

# What may follow the server's own address in a URL copied from a browser or from curl.
_PAGE = re.compile(r"/(?:(?:trace|api/(?:v3/)?traces)/(?P<id>[0-9a-fA-F]+)|search|api/traces)$")


class Jaeger:
    """A Jaeger server, given by its address or by the URL of a trace or a search in its UI."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise CommandError(f"not a valid URL ({error}).") from None
        path = parts.path.rstrip("/")
        page = _PAGE.search(path)
        login, _, host = parts.netloc.rpartition("@")
        self.address = f"{parts.scheme}://{host}{path[: page.start()] if page else path}"
        self.notes: list[str] = []
        self._trace_id = page["id"] if page else None
        self._services = parse_qs(parts.query).get("service", [])
        self._login = base64.b64encode(unquote(login).encode()).decode()

    def spans(
        self,
        *,
        services: list[str],
        since: timedelta,
        limit: int,
        progress: Callable[[float], None],
    ) -> Iterator[Span]:
        if self._trace_id:
            yield from self._traces(f"traces/{self._trace_id}", {})
            return
        # Searching by workflow span keeps the app's other traffic from using up the limit.
        searches = [
            (service, operation)
            for service in self._choose(services or self._services)
            for operation in self._list("operations", service=service)
            if operation.startswith(f"{names.INVOKE_WORKFLOW} ")
        ]
        now = datetime.now(timezone.utc)
        for done, (service, operation) in enumerate(searches, 1):
            query = _query(service, operation, now - since, now + timedelta(minutes=5), limit)
            found = list(self._traces("traces", query))
            if any(span.step for span in found) and len({s.trace_id for s in found}) >= limit:
                self.notes.append(
                    f"Read only {limit} traces of {operation} in {service}: raise --limit for more."
                )
            yield from found
            progress(done / len(searches))

    def _choose(self, wanted: list[str]) -> list[str]:
        known = self._list("services")
        for service in wanted:
            if service not in known:
                raise CommandError(
                    f"{self.address} has no service {service!r}. "
                    f"It has: {', '.join(known[:20]) or 'none'}."
                )
        return wanted or known

    def _list(self, what: str, **query: str) -> list[str]:
        body = self._get(what, query)
        try:
            items = json.loads(body).get(what) or []
            return sorted({str(item["name"] if isinstance(item, dict) else item) for item in items})
        except (ValueError, KeyError, AttributeError, TypeError):
            raise CommandError(
                f"{self.address} did not answer as Jaeger does. Give the address of its UI, "
                "usually on port 16686."
            ) from None

    def _traces(self, path: str, query: dict[str, str]) -> Iterator[Span]:
        answer = io.BytesIO(self._get(path, query))
        return read_spans(answer, f"the answer from {self.address}", self.notes)

    def _get(self, path: str, query: dict[str, str]) -> bytes:
        try:
            request = urllib.request.Request(f"{self.address}/api/v3/{path}?{urlencode(query)}")
            if self._login:
                request.add_unredirected_header("Authorization", f"Basic {self._login}")
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                return bytes(response.read())
        except HTTPError as error:
            with error:
                message = _message(error)
            if error.code == 404 and path == "traces":
                return b""  # how Jaeger 2 says that a search found nothing
            raise CommandError(f"{self.address} answered {error.code}: {message}.") from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise CommandError(f"cannot reach {self.address}: {reason}.") from None


def _query(
    service: str, operation: str, start: datetime, end: datetime, limit: int
) -> dict[str, str]:
    # Jaeger 2 has renamed these, and each release ignores the spellings it does not know.
    values = {
        ("serviceName", "service_name"): service,
        ("operationName", "operation_name"): operation,
        ("startTimeMin", "start_time_min"): f"{start:%Y-%m-%dT%H:%M:%SZ}",
        ("startTimeMax", "start_time_max"): f"{end:%Y-%m-%dT%H:%M:%SZ}",
        ("searchDepth", "num_traces"): str(limit),
    }
    return {f"query.{key}": value for keys, value in values.items() for key in keys}


def _message(error: HTTPError) -> str:
    try:
        detail = json.load(error)["error"]
        return str(detail["message"] if isinstance(detail, dict) else detail)
    except (ValueError, KeyError, TypeError, OSError, HTTPException):
        return str(error.reason)
