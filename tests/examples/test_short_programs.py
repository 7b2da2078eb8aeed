import ast
import sys

import pytest

from tests.pages import ROOT, read, run

LOOP = "examples/existing_loop.py"


def printed(path, folder):
    return run([sys.executable, str(ROOT / path)], folder).splitlines()


def test_the_existing_loop(tmp_path):
    passed, bounced, lost = printed(LOOP, tmp_path)
    assert passed == "policy_agent: found fares"
    assert bounced.startswith(
        "HopLimitExceeded: The handoff from 'policy_agent' to 'booking_agent'"
    )
    assert "possible ping-pong" in bounced
    assert lost.startswith("UnknownReceiver: The handoff from 'booking_agent' to 'shipping_agent'")
    assert "a luggage question" in lost


def test_with_two_hops_the_refused_one_is_booking_to_policy(tmp_path):
    (tmp_path / "app.py").write_text(read(LOOP).replace("max_hops=1", "max_hops=2"))
    assert (
        "from 'booking_agent' to 'policy_agent' (hop 3)"
        in printed(tmp_path / "app.py", tmp_path)[1]
    )


def test_the_loop_is_a_working_app_without_its_few_added_lines():
    lines = read(LOOP).splitlines()
    original = "\n".join(line for line in lines if not line.endswith("# added"))
    assert len(lines) - len(original.splitlines()) == 5
    assert not {"guard", "hopguard"} & {getattr(n, "id", "") for n in ast.walk(ast.parse(original))}
    assert not any(line.startswith(" ") for line in lines if line.endswith("# added"))
    app = {"__name__": __name__}
    exec(original, app)
    assert app["handle"]("Can I change my flight?") == "policy_agent: found fares"
    with pytest.raises(KeyError, match=r"^'shipping_agent'$"):
        app["handle"]("Send my luggage home.")


def test_carried_constraints(tmp_path):
    blocked, read_rows, dropped, softened = printed("examples/carried_constraints.py", tmp_path)
    assert blocked.startswith("ToolBlocked") and "constraint C1, set by ops" in blocked
    assert read_rows == "3 rows in orders"
    assert dropped.startswith("ConstraintDropped") and "(hop 2) dropped constraint C3" in dropped
    assert softened.startswith("ConstraintAltered") and "(hop 3)" in softened
    assert "SHA-256" in softened and "C1 has a changed 'forbids'" in softened


def test_healthy_teams(tmp_path):
    assert printed("examples/healthy_teams.py", tmp_path) == [
        "Refunded. triage > billing > triage: 2 hops, 0 violations",
        "20 invoices checked. supervisor > worker: 20 hops, 0 violations",
        f"Draft 3 is good. {' > '.join(['writer', 'critic'] * 3)}: 5 hops, 0 violations",
    ]
