"""A process pool forks its workers during one user's request, and then serves everyone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from hopguard import Constraint, Guard, Handoff, NoRequest

guard = Guard(max_hops=3)


@guard.agent
def triage(task):
    return Handoff("billing", task="Refund it.")


@guard.agent
def billing(task):
    return task


def serve(text):
    return guard.run("triage", text)


@pytest.fixture
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        yield pool


def test_a_worker_keeps_nothing_of_the_request_that_forked_it(pool):
    with guard.request("My card is 4111.", constraints=[Constraint("C1")]):
        pool.submit(serve, "My card is 4111.").result(30)
        assert pool.submit(serve, "Where is it?").result(30) == "Where is it?\n\nRefund it."


def test_a_forked_worker_is_outside_the_request_and_its_parent_still_inside(pool):
    with guard.request("My card is 4111.") as request:
        with pytest.raises(NoRequest):
            pool.submit(billing, "Refund it.").result(30)
        billing(triage("").task)
    assert request.path == ("triage", "billing")
