"""The page and the example, run as a user would."""

import sys

from tests.pages import ROOT, run, run_page
from tests.protocols.mcp.serving import KEY


def test_the_page(tmp_path):
    assert "constraint C1" in run_page("docs/mcp.md", tmp_path, {"HOPGUARD_KEY": KEY})


def test_the_example():
    printed = run([sys.executable, "examples/mcp_server/desk.py"], ROOT)
    healthy, blocked, bounced = (part.splitlines()[1] for part in printed.strip().split("\n\n"))
    assert healthy == "Refunded."
    assert blocked.startswith("'billing' may not call the tool 'refund': constraint C1")
    assert bounced.startswith("PingPongDetected: ")
