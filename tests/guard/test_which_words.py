"""Which of the user's words an agent gets: found and given turns, withholding, and `redact`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopguard import (
    ConfigurationError,
    Guard,
    Handoff,
    HandoffRefused,
    RequestAltered,
    ToolBlocked,
    current,
)
from tests.guard.receiving import BLOCK, received, user
from tests.watching import RULES, TEXT, relay

CARD = "4111 1111"
PAYMENT = f"Pay with card {CARD} today."


def hide(text):
    return text.replace(CARD, "[CARD]")


def found(turns, prompt="task", guard=None, **options):
    """Return what a worker reads, and its package, in a workflow that is called with a chat."""
    guard = guard or Guard(max_hops=3)
    worker = guard.agent(lambda task: (task, current()), name="worker", **options)

    @guard.workflow
    def handle(messages):
        relay(guard, "first")()
        return worker(prompt)

    return handle([user(turn) for turn in turns])


@pytest.mark.parametrize(
    ("turns", "restored"),
    [
        (["one", "two", "x" * 16], ["x" * 16]),
        (["one", "two", "x" * 15], ["two", "x" * 15]),
        (["one", "y" * 2000, "Yes, do it."], ["y" * 2000, "Yes, do it."]),
        (["one", "y" * 2001, "Yes, do it."], ["Yes, do it."]),
        (["Yes, do it."], ["Yes, do it."]),
        (["one", BLOCK, "Yes, do it."], ["one", "Yes, do it."]),
    ],
)
def test_a_found_request_brings_the_turn_before_only_if_it_cannot_stand_alone(turns, restored):
    assert found(turns)[0] == "\n\n".join([*restored, "task"])


def test_turn_200_is_no_longer_than_turn_2_and_the_package_still_lists_every_turn():
    turns = [f"Question {n:03}: where is it?" for n in range(200)]
    (second, _), (last, package) = found(turns[:2]), found(turns)
    assert (len(last), package.earlier) == (len(second), tuple(turns[:-1]))


@pytest.mark.parametrize(("n", "restored"), [(0, []), (1, ["y" * 3000]), (9, ["one", "y" * 3000])])
@pytest.mark.parametrize("text", [TEXT, "Yes."])
def test_earlier_turns_overrides_both_rules_on_the_guard_or_on_one_agent(n, restored, text):
    earlier, expected = ["one", "y" * 3000], "\n\n".join([*restored, text, "task"])
    assert found([*earlier, text], guard=Guard(max_hops=3, earlier_turns=n))[0] == expected
    other = Guard(max_hops=3, earlier_turns=1)
    assert found([*earlier, text], guard=other, earlier_turns=n)[0] == expected
    assert received("task", text, earlier, earlier_turns=n) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"earlier_turns": -1},
        {"earlier_turns": True},
        {"attachments": "yes"},
        {"layout": "x"},
        {"redact": 1},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Guard(max_hops=1, **options)


def test_withholding_adds_no_words_and_removes_none(telemetry):
    guard = telemetry.guard(constraints=RULES)
    assert found(["one", "Yes."], guard=guard, verbatim="withhold")[0] == f"{BLOCK}\n\ntask"
    assert telemetry.span("invoke_agent worker").attributes["hopguard.verbatim"] == "withheld"
    assert received([user(TEXT)], verbatim="withhold") == [user(TEXT)]


def test_words_that_were_withheld_from_a_sender_trip_no_require():
    guard = Guard(max_hops=3, verbatim="require")
    strict = guard.agent(lambda task: task, name="strict")
    with guard.request(TEXT):
        relay(guard, "first")()
        search = relay(guard, "search", verbatim="withhold")
        assert search("q", lambda: strict("results")) == f"{TEXT}\n\nresults"
    with pytest.raises(RequestAltered), guard.request(TEXT):
        relay(guard, "first")()
        strict("results")


@pytest.mark.parametrize(
    ("text", "passed"),
    [(" Pay it. \n", "Pay it."), ("Pay\r\nit", "Pay\nit"), ("Pay\nit\n", "So: Pay\r\nit")],
)
@pytest.mark.parametrize("verbatim", ["require", "restore"])
def test_outer_white_space_and_line_endings_make_no_difference(text, passed, verbatim):
    for prompt in (passed, [user(passed)]):
        assert received(prompt, text, verbatim=verbatim) is prompt


def test_only_the_redacted_words_reach_packages_prompts_and_spans(telemetry, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    guard = telemetry.guard(redact=hide)
    worker = guard.agent(lambda task: (task, current()), name="worker")
    with guard.request(PAYMENT, earlier=[f"It is {CARD}"]) as request:
        first = relay(guard, "first")(PAYMENT, current)
        relay(guard, "first")(then=Handoff("worker", task=f"See: {PAYMENT}", request=PAYMENT))
        prompt, package = worker("task")
    assert prompt == "It is [CARD]\n\nPay with card [CARD] today.\n\ntask"
    recorded = [dict(span.attributes) for span in telemetry.spans]
    assert "[CARD]" in str(recorded)
    assert CARD not in str([first, package, package.brief(), request.text, recorded])


@pytest.mark.parametrize("form", [PAYMENT, hide(PAYMENT)])
def test_either_form_of_a_redacted_request_is_whole(form):
    guard = Guard(max_hops=3, redact=hide, verbatim="require")
    worker = guard.agent(lambda task: task, name="worker")
    with guard.request(PAYMENT):
        relay(guard, "first")(then=Handoff("worker", request=form))
        assert worker(form) is form


def test_two_users_whose_words_redact_alike_do_not_share_a_request():
    guard = Guard(max_hops=3, redact=lambda text: "[ALL]")
    serve = guard.workflow(lambda task: relay(guard, "a")(then=lambda: None))
    with guard.request("I am Ann.") as request, ThreadPoolExecutor() as pool:
        pool.submit(serve, "I am Bob.").result()
        assert request.path == ()
        pool.submit(serve, "I am Ann.").result()
        assert request.path == ("a",)


@pytest.mark.parametrize(
    ("redact", "error"), [(lambda text: 1 / 0, ZeroDivisionError), (len, ConfigurationError)]
)
def test_a_redactor_that_fails_fails_the_request(redact, error):
    guard, ran = Guard(max_hops=1, redact=redact), []
    with pytest.raises(error):
        guard.run(guard.agent(lambda task: ran.append(task), name="a"), TEXT)
    assert ran == []


PICTURES = [
    ({"type": "image_url", "image_url": {"url": "data:,"}}, "text"),
    ({"type": "input_file", "file_id": "f"}, "input_text"),
    ({"type": "image", "source": {"type": "url", "url": "u"}}, "text"),
]


def with_picture(picture, kind, prompt, **options):
    guard = Guard(max_hops=3, layout=options.pop("layout", "separate"))
    worker = guard.agent(lambda messages: list(messages), name="worker", **options)
    handle = guard.workflow(lambda messages: relay(guard, "first")() or worker(prompt))
    return handle([user([{"type": kind, "text": TEXT}, picture])])


@pytest.mark.parametrize(("picture", "kind"), PICTURES)
@pytest.mark.parametrize("layout", ["separate", "merged"])
def test_attachments_come_back_once_and_only_when_asked_for(picture, kind, layout):
    def parts(prompt, **options):
        got = with_picture(picture, kind, prompt, layout=layout, **options)
        return [p for m in got if isinstance(m["content"], list) for p in m["content"]]

    attached, text = parts([user("task")], attachments=True)
    assert (attached, text["type"], text["text"][: len(TEXT)]) == (picture, kind, TEXT)
    assert parts([user([picture])], attachments=True).count(picture) == 1
    assert parts([user("task")]) == parts([user("x")], attachments=True, verbatim="withhold") == []


def test_an_attachment_in_another_format_is_left_out_with_a_warning(caplog):
    gemini = [{"role": "user", "parts": [{"text": "task"}]}]
    got = json.dumps(with_picture(*PICTURES[0], gemini, attachments=True))
    assert TEXT in got and "image_url" not in got
    assert "'worker' reads another message format" in caplog.text


@pytest.mark.parametrize("prompt", ["task", [user("task")]])
def test_observing_records_how_much_enforcing_would_add(telemetry, prompt):
    guard = telemetry.guard(mode="observe", constraints=RULES)
    assert found([TEXT], prompt, guard)[0] is prompt
    gaps = 4 if isinstance(prompt, str) else 0
    recorded = [
        (s.attributes["hopguard.would_add.characters"], s.attributes["hopguard.would_add.words"])
        for s in map(telemetry.span, ("invoke_agent first", "invoke_agent worker"))
    ]
    assert recorded == [(0, False), (len(TEXT) + len(BLOCK) + gaps, True)]


def test_a_glob_gives_rules_and_makes_no_name_known():
    guard = Guard(max_hops=3)
    guard.declare("w*", verbatim="withhold")
    guard.declare("work*", verbatim="off", earlier_turns=1)
    assert guard.routes() == []
    assert found(["one", TEXT], guard=guard)[0] == "task"
    guard.declare("worker", verbatim="restore")
    assert found(["one", TEXT], guard=guard)[0] == f"one\n\n{TEXT}\n\ntask"
    with pytest.raises(KeyError), guard.request(TEXT):
        relay(guard, "first")(then=Handoff("writer"))


def test_every_matching_limit_applies(tmp_path):
    (tmp_path / "policy.toml").write_text(
        'max_hops = 3\nearlier_turns = 2\nlayout = "merged"\nattachments = true\n'
        '[agents."*"]\ntools = ["get_*", "pay"]\nhands_to = ["b", "c"]\n'
        '[agents.a]\ntools = ["get_order", "drop"]\nhands_to = ["c", "d"]\n'
        '[agents."[ce]"]\naccepts = "team:desk"\n'
    )
    guard = Guard.from_file(tmp_path / "policy.toml", agents=["b", "c", "d"])
    a = relay(guard, "a")
    with guard.request(TEXT):
        assert a(then=guard.tool(lambda: "ran", name="get_order")) == "ran"
        for name in ("pay", "drop"):
            with pytest.raises(ToolBlocked):
                a(then=guard.tool(lambda: "ran", name=name))
    for receiver in "bcd":
        with pytest.raises(HandoffRefused), guard.request(TEXT):
            a(then=Handoff(receiver))
    guard.declare("a", team="desk")
    assert [receiver for sender, receiver in guard.routes() if sender == "a"] == ["c"]


def test_a_name_that_reads_as_a_glob_still_names_its_agent():
    guard = Guard(max_hops=3)
    guard.declare("Analyst [EU]", tools=[])
    starred = relay(guard, "star*", tools=[])
    with guard.request(TEXT):
        starred(then=Handoff("Analyst [EU]"))
        assert relay(guard, "starling")(then=guard.tool(lambda: "ran", name="pay")) == "ran"


def test_check_judges_the_agents_that_a_glob_matches_and_notices_a_misspelt_withhold():
    guard = Guard(max_hops=3)
    guard.declare("w*", hands_to=["boss"])
    guard.declare("w1", team="x")
    guard.declare("boss", accepts="team:x")
    guard.declare("Analyst [EU]")
    guard.declare("w[12]")
    assert guard.check() == []
    assert {sender for sender, _ in guard.routes()} == {"w1", "boss", "Analyst [EU]"}
    guard.declare("sercher", verbatim="withhold")
    relay(guard, "searcher")
    assert [finding.subject for finding in guard.check()] == ["sercher"]
