"""Under an adapter: the app's own edits of the user's words, and a framework's caches."""

import re

import pytest

from hopguard import Guard, current
from hopguard.adapters import Run
from hopguard.adapters.formats import LANGCHAIN, OPENAI_CHAT
from tests.guard.receiving import user
from tests.watching import RULES, TEXT, relay

PAYMENT = "Refund ALL orders to card 4111 1111, and mail ann@example.com."
OK = {"role": "assistant", "content": "ok"}


def restored_after(first_agent, guard=None, text=PAYMENT, resume=None):
    """Return the request as a worker gets it, once ``first_agent`` has done its part."""
    run = Run(guard or Guard(max_hops=3), text, resume=resume)

    def app():
        boss = run.start_agent("boss")
        first_agent(boss)
        seen = run.start_agent("w", under=boss).before_model([user("task")], OPENAI_CHAT)
        return seen.messages[-1]["content"].split("\n")[1]

    return run.call(app)


def reads(text):
    return lambda boss: boss.before_model([user(text)], OPENAI_CHAT)


def hooked(after, **how):
    return lambda boss: boss.before_hooks([user(PAYMENT)], OPENAI_CHAT).finish(after, **how)


@pytest.mark.parametrize(
    "masked",
    [
        "Refund ALL orders to card [REDACTED_CREDIT_CARD], and mail <EMAIL_ADDRESS>.",
        "Refund ALL orders to card **** 1111, and mail ann@****.com.",
        "Refund ALL orders to card <card_hash:1f2e>, and mail [email].",
    ],
)
def test_a_masked_copy_is_an_edit_wherever_it_stands(masked):
    assert restored_after(reads(masked)) == masked


@pytest.mark.parametrize(
    "other", ["Refund ALL orders.", "[HANDOFF]", "Refund [ORDER].", f"Classify: {PAYMENT[:20]}"]
)
def test_a_task_or_the_apps_own_prompt_is_no_edit(other):
    assert restored_after(reads(other)) == PAYMENT


def test_the_same_id_is_the_same_message_whatever_its_text_and_trips_no_require():
    def edits(boss):
        boss.run.notice([{**user(PAYMENT), "id": "m1"}], LANGCHAIN)
        boss.before_model([{**user("Bitte erstatten."), "id": "m1"}], LANGCHAIN)
        assert boss.package.request == "Bitte erstatten."

    assert restored_after(edits, Guard(max_hops=3, verbatim="require")) == "Bitte erstatten."


def test_an_edit_is_found_by_its_id_however_far_back_it_stands():
    later = [{**user(f"Step {n}."), "id": f"s{n}"} for n in range(50)]

    def edits(boss):
        boss.run.notice([{**user(PAYMENT), "id": "m1"}, *later], LANGCHAIN)
        boss.run.notice([{**user("Bitte erstatten."), "id": "m1"}, *later], LANGCHAIN)

    assert restored_after(edits) == "Bitte erstatten."


@pytest.mark.parametrize(
    ("after", "may_summarise", "is_edit"),
    [
        ([user("Refund ALL orders to card hidden, and mail Ann.")], False, True),
        ([user("Refund ALL orders to card hidden, and mail Ann.")], True, True),
        ([user(PAYMENT[:20])], False, True),
        ([user("Refund orders to card 4111 1111, mail ann@example.com.")], True, False),
        ([user("A question about billing.")], False, False),
        ([OK, user("Refund ALL orders."), OK], False, False),
        ([], False, False),
    ],
)
def test_a_hook_edits_a_message_that_keeps_its_position_and_most_of_its_words(
    after, may_summarise, is_edit
):
    expected = after[0]["content"] if is_edit else PAYMENT
    assert restored_after(hooked(after, may_summarise=may_summarise)) == expected


def test_a_receivers_hook_sees_the_words_that_it_is_to_get_and_keeps_none():
    run = Run(Guard(max_hops=3), PAYMENT)

    def app():
        worker = run.start_agent("w", under=run.start_agent("boss"))
        hooks = worker.before_hooks([user("task 4111")], OPENAI_CHAT)
        stored = hooks.finish([user(m["content"].replace("4111", "x")) for m in hooks.messages])
        assert stored == [user("task x")]
        assert worker.before_hooks(stored, OPENAI_CHAT, kept=[user(PAYMENT)]).messages == stored
        return worker.before_model(stored, OPENAI_CHAT).messages[0]["content"]

    assert (
        run.call(app)
        == f"The user's request:\n{PAYMENT.replace('4111', 'x')}\n\nYour task:\n\ntask x"
    )


def test_an_edit_holds_in_a_request_that_the_app_opened_and_after_a_pause():
    guard = Guard(max_hops=3)

    def edits_and_pauses(boss):
        boss.screen(lambda text: text.replace("4111", "x"))
        boss.run.pause("key")

    with guard.request(PAYMENT):
        edited = restored_after(edits_and_pauses, guard)
    assert edited == PAYMENT.replace("4111", "x")
    assert restored_after(lambda boss: None, guard, resume="key") == edited
    assert restored_after(lambda boss: None, guard) == PAYMENT


class Cached:
    """A framework's cache around one worker, whose key knows nothing of the user."""

    def __init__(self, **options):
        self.guard, self.results, self.made = Guard(max_hops=3, **options), {}, 0

    def serve(self, text, work=None, **request):
        work = work or (lambda agent: agent.before_model([user("task")], OPENAI_CHAT))
        with self.guard.request(text, **request):
            run = Run(self.guard, text)
            run.call(lambda: self.look_up(run, "key", work))
        return self.made

    def look_up(self, run, key, work):
        scope = run.cache_scope()
        for suffix in scope.to_read():
            if key + suffix in self.results:
                return scope.hit(suffix)
        self.made += 1
        result = work(run.start_agent("w", under=run.start_agent("boss")))
        self.results[key + scope.to_write()] = result


def test_a_result_made_from_restored_words_serves_only_the_same_words_and_constraints():
    cache = Cached(redact=lambda text: text[:4])
    assert [cache.serve(text) for text in ("I am Ann", "I am Ann", "I am Bob")] == [1, 1, 2]
    assert cache.serve("I am Ann", constraints=RULES) == 3
    assert cache.serve("I am Ann", earlier=["Pay?"]) == 4


@pytest.mark.parametrize("options", [{"verbatim": "withhold"}, {"mode": "observe"}])
def test_a_result_made_without_the_words_serves_everyone(options):
    cache = Cached(constraints=RULES, **options)
    assert [cache.serve(text) for text in (TEXT, PAYMENT)] == [1, 1]


def test_reading_the_package_or_a_private_result_makes_a_result_private():
    def reads_package(agent):
        with agent.inside():
            current()

    cache = Cached()
    assert [cache.serve(text, reads_package) for text in (TEXT, PAYMENT)] == [1, 2]
    cache = Cached()
    cache.serve(TEXT)
    with cache.guard.request(TEXT):
        run = Run(cache.guard, TEXT)
        run.call(lambda: cache.look_up(run, "outer", lambda _: cache.look_up(run, "key", None)))
    assert "outer" not in cache.results and len(cache.results) == 2


@pytest.mark.parametrize("head", ["[Handoff from triage] ", "About 4111: "])
def test_an_edit_is_found_where_a_framework_quotes_the_words_in_a_task(head):
    def edits(boss):
        hooks = boss.before_hooks([user(f"{head}{PAYMENT} Go.")], OPENAI_CHAT)
        hooks.finish([user(m["content"].replace("4111", "x")) for m in hooks.messages])

    assert restored_after(edits) == PAYMENT.replace("4111", "x")


def test_a_request_that_is_opened_inside_cached_work_makes_it_private():
    def opens_a_request(agent):
        with cache.guard.request("Look it up."):
            relay(cache.guard, "inner")(then=current)

    cache = Cached()
    assert [cache.serve(text, opens_a_request) for text in (TEXT, PAYMENT)] == [1, 2]


def test_a_wordy_stand_in_for_a_number_is_an_edit():
    wordy = re.sub(r"4111[ \d]*\d", " ".join(f"word{c}" for c in "abcdefghijklm"), PAYMENT)
    assert restored_after(hooked([user(wordy)], may_summarise=False)) == wordy


@pytest.mark.parametrize(
    ("task", "edited", "restored"),
    [
        ("Pay 4111 1111.", "Pay [CARD].", PAYMENT.replace("4111 1111", "[CARD]")),
        ("Mail ann@example.com", "Mail someone", PAYMENT.replace("ann@example.com", "someone")),
        ("Refund ALL orders", "Please refund some orders", PAYMENT),
        ("Pay 4111 1111.", "Pay 4111 1111. Be brief.", PAYMENT),
    ],
)
def test_what_a_hook_hides_in_the_last_message_is_hidden_in_the_words(task, edited, restored):
    run = Run(Guard(max_hops=3), PAYMENT)

    def app():
        worker = run.start_agent("w", under=run.start_agent("boss"))
        hooks = worker.before_hooks([user(task)], OPENAI_CHAT)
        stored = hooks.finish([*hooks.messages[:-1], user(edited)])
        return worker.before_model(stored, OPENAI_CHAT).messages[0]["content"]

    assert run.call(app).split("\n")[1] == restored
