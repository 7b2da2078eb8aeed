"""The two pages and the example, run as a user would."""

import json
import re
import sys

from cryptography.fernet import Fernet

from hopguard import Budget
from tests.observability.servers import free_port
from tests.pages import ROOT, read, run, run_page
from tests.remote import processes
from tests.remote.team import KEY


def test_the_services_page(tmp_path, redis_url):
    """Its outputs come from servers that must outlive one program, so this runs it in parts."""
    port, page = free_port(), read("docs/services.md")
    env = {
        "HOPGUARD_KEY": KEY,
        "REDIS_URL": f"{redis_url}/4",
        "BILLING_URL": f"http://127.0.0.1:{port}",
        "PYTHONPATH": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    for title, code in re.findall(r'```python(?: title="(.+?)")?\n(.*?)```', page, re.S):
        with (tmp_path / (title or "page.py")).open("a", encoding="utf-8") as file:
            file.write(code)
    python = [sys.executable, "-m"]
    with (
        processes.running([*python, "uvicorn", "billing:app", f"--port={port}"], **env) as server,
        processes.running([*python, "celery", "-A", "tasks", "worker", "-c", "1"], **env),
    ):
        processes.wait_for_port(server, port)
        printed = [run([*python, name], tmp_path, env) for name in ("desk", "send", "page")]
    expected = re.findall(r"```text output\n(.*?)\n```", page, re.S)
    for shown, output in zip(expected, printed, strict=True):
        assert output.startswith(shown)


def test_the_envelope_page(tmp_path):
    assert "hg1 request" in run_page("docs/envelope.md", tmp_path)


def test_the_envelope_page_names_every_field(pair, caller):
    team = caller(pair[0], max_hops=1, max_tool_repeats=2, budget=Budget(seconds=600))
    with team.guard.request("hi") as request:
        team.front("go")
        snapshot = request.snapshot()
    refusal = team.client.post("/agents/back", json="go", headers={"hopguard-envelope": snapshot})
    fields = set()
    for token in (snapshot, refusal.headers["hopguard-reply"]):
        json.loads(Fernet(KEY).decrypt(token[4:]), object_hook=fields.update)
    assert {"to", "ping_pong", "unclear", "options", "waited", "new_call"} <= fields
    assert fields - set(re.findall(r"`(\w+)`", read("docs/envelope.md"))) == {"order"}


def test_the_two_service_example():
    printed = run([sys.executable, "examples/two_services/run.py"], ROOT)
    healthy, blocked, bounced = (part.splitlines()[1] for part in printed.strip().split("\n\n"))
    assert healthy == "Refunded."
    assert blocked.startswith("ToolBlocked: 'billing' may not call the tool 'refund'")
    assert bounced.startswith("HopLimitExceeded: The handoff from 'triage' to 'billing' (hop 5)")
