import subprocess
import sys
from contextlib import contextmanager
from itertools import cycle

import pytest
from openai import OpenAI

import hopguard
from examples.openai_loop import loop
from examples.openai_loop.scripted_server import call, serve

REQUEST = "List ALL the invoices of account A-7."
TO_BILLING = call("transfer_to_billing", reason="invoices", task="List the last invoice.")
TO_TRIAGE = call("transfer_to_triage", reason="not mine")


@contextmanager
def app(script):
    with serve(script) as server, OpenAI(base_url=server.url, api_key="unused") as client:
        yield loop.build(client, "scripted"), server.requests


def test_it_runs_as_a_program():
    result = subprocess.run([sys.executable, loop.__file__], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "tool_blocked" in result.stdout
    assert "Answer: A-7 has 2 invoices" in result.stdout


def test_the_model_picks_a_receiver_which_gets_the_users_words(chains):
    with app([TO_BILLING, call("list_invoices", account="A-7"), "Two."]) as (guard, sent):
        assert guard.run("triage", REQUEST) == "Two."
    chains.last.assert_path("triage", "billing")
    chains.assert_no_violations()
    assert [tool["function"]["name"] for tool in sent[0]["tools"]] == ["transfer_to_billing"]
    assert sent[1]["messages"][1]["content"].startswith(REQUEST)
    assert sent[2]["messages"][-1] == {
        "role": "tool",
        "tool_call_id": "call_2",
        "content": "A-7 has 2 invoices, both paid.",
    }


def test_the_model_is_told_why_a_tool_did_not_run(chains):
    with app([TO_BILLING, call("delete_invoices", account="A-7"), "Sorry."]) as (guard, sent):
        assert guard.run("triage", REQUEST) == "Sorry."
    chains.last.assert_blocked("delete_invoices", by="C1")
    assert "constraint C1, set by ops" in sent[2]["messages"][-1]["content"]


def test_a_ping_pong_stops():
    with (
        app(cycle([TO_BILLING, TO_TRIAGE])) as (guard, sent),
        pytest.raises(hopguard.HopLimitExceeded, match="possible ping-pong"),
    ):
        guard.run("triage", REQUEST)
    assert len(sent) == 4


@pytest.mark.parametrize(
    ("mistake", "told"),
    [(call("transfer_to_sales"), "no tool"), (TO_BILLING | {"arguments": "{"}, "Bad arguments")],
)
def test_the_model_can_recover_from_a_bad_call(mistake, told):
    with app([mistake, TO_BILLING, "Done."]) as (guard, sent):
        assert guard.run("triage", REQUEST) == "Done."
    assert told in sent[1]["messages"][-1]["content"]
