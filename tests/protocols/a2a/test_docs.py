"""The page and the example, run as a user would."""

import re
import sys

import pytest

from tests.observability.servers import free_port
from tests.pages import ROOT, read, run
from tests.protocols.a2a.serving import NO_PROXY
from tests.remote import processes
from tests.remote.team import KEY

PAGE = read("docs/a2a.md")
FILES = dict(re.findall(r'```python title="(.+?)"\n(.*?)```', PAGE, re.S))
PROGRAMS = [("billing", "desk"), ("adk_billing", "adk_desk")]
SHOP = """
import sys

from tests.protocols.a2a.adk_team import Does

passes = Does(tool="transfer_to_agent", arguments={"agent_name": "billing"})
model = Does(tool="refund") if "uvicorn" in sys.modules["__main__"].__file__ else passes


def refund() -> str:
    return "Refunded."
"""


def test_every_block_of_the_page_is_run():
    assert list(FILES) == [f"{name}.py" for pair in PROGRAMS for name in pair]
    assert PAGE.count("```python") == len(FILES)


@pytest.mark.parametrize(("server", "caller"), PROGRAMS)
def test_the_page(tmp_path, server, caller):
    for name, code in {**FILES, "shop.py": SHOP}.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    port = free_port()
    env = {"HOPGUARD_KEY": KEY, "BILLING_URL": f"http://127.0.0.1:{port}", "PORT": str(port)}
    env.update(NO_PROXY, PYTHONPATH=str(tmp_path))
    uvicorn = [sys.executable, "-m", "uvicorn", f"{server}:app", f"--port={port}"]
    with processes.running(uvicorn, **env) as process:
        processes.wait_for_port(process, port)
        printed = run([sys.executable, "-m", caller], ROOT, env)
    shown = re.search(rf'title="{caller}.py".*?```text output\n(.*?)\n```', PAGE, re.S)[1]
    assert printed.startswith(shown)


def test_the_example():
    printed = run([sys.executable, "examples/a2a_services/run.py"], ROOT)
    healthy, blocked, looped = (part.splitlines()[1] for part in printed.strip().split("\n\n"))
    assert healthy == "Refunded."
    assert blocked.startswith("ToolBlocked: 'billing' may not call the tool 'refund'")
    assert looped.startswith("HopLimitExceeded: The handoff from 'shipping' to 'billing' (hop 5)")
