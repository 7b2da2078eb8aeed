import json
from contextlib import suppress

import pytest

from hopguard import ConfigurationError, Guard, Handoff, HandoffRefused, ToolBlocked, Violation
from hopguard._api.policy_file import PolicyFile
from tests.pages import read
from tests.watching import TEXT, relay

POLICY = '''\
name = "support"
max_hops = 2

[[constraints]]
id = "C1"
forbids = "delete_*"
description = """
Nichts löschen.
Nie."""

[agents.billing]
hands_to = []
'''


def load(tmp_path, content, **overrides):
    path = tmp_path / "policy.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Guard.from_file(path, **overrides)


@pytest.mark.parametrize("content", [POLICY, "\ufeff" + POLICY.replace("\n", "\r\n")])
def test_a_policy_holds_however_it_was_saved(tmp_path, content):
    guard = load(tmp_path, content)
    assert (guard.name, guard.constraints[0].description) == ("support", "Nichts löschen.\nNie.")
    with pytest.raises(HandoffRefused), guard.request(TEXT):
        with pytest.raises(ToolBlocked):
            guard.tool(lambda: None, name="delete_it")()
        relay(guard, "triage")(then=Handoff("billing"))
        relay(guard, "billing")(then=Handoff("triage"))


def test_the_options_for_ending_well_hold(tmp_path):
    guard = load(
        tmp_path,
        'max_hops = 2\ncorrections = 1\nmax_tool_repeats = 1\nrepeatable = ["poll"]\n'
        'inherit_tools = true\nfallback_message = "Sorry."\n'
        "[budget]\ntool_calls = 4\nmodel_calls = 1\ntokens = 1\nseconds = 600\n"
        '[agents.boss]\ntools = ["poll", "look"]',
    )
    poll, look, drop = (guard.tool(lambda: None, name=name) for name in ("poll", "look", "drop"))

    @guard.agent
    def worker():
        for tool in (drop, poll, poll, look, look, poll, poll):
            with suppress(Violation):
                tool()

    with guard.request(TEXT) as request:
        assert guard.run(guard.agent(lambda task: worker(), name="boss"), TEXT) == "Sorry."
    assert [(v.rule, v.outcome) for v in request.violations] == [
        ("tool_not_allowed", "blocked"),
        ("tool_loop", "corrected"),
        ("budget", "fallback"),
    ]


def test_overrides_win(tmp_path):
    assert load(tmp_path, 'mode = "enforce"', max_hops=1, mode="observe").mode == "observe"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("max_hop = 2", "max_hop: unknown key (did you mean max_hops?)"),
        ("", "max_hops: set it"),
        ('max_hops = "2"', "max_hops: Input should be a valid integer, with no quotes"),
        ("max_hops = -1", "max_hops: Input should be greater"),
        ("max_hops = 1\ncorrections = -1", "corrections: Input should be greater"),
        ("max_hops = 1\nmax_tool_repeats = 0", "max_tool_repeats: Input should be greater"),
        ("max_hops = 1\n[budget]\ntokens = -1", "budget.tokens: Input should be greater"),
        ("max_hops = 1\n[budget]\nseconds = inf", "`seconds` must be"),
        ("max_hops = 1\n[budget]\ntoken = 1", "budget.token: unknown key (did you mean tokens?)"),
        ("max_hops = 1\nbudget = 5", "budget: write it as a table"),
        ("max_hops = 1\ntokens = 5", "tokens: unknown key (move it under [budget])"),
        ('max_hops = 1\nname = ""', "`name` must be"),
        ("max_hops = 1\napproval_timeout = inf", "approval_timeout"),
        ('max_hops = 1\nmode = "watch"', "mode: Input should be 'enforce' or 'observe'"),
        (POLICY + "max_repeats = 2", "agents.billing.max_repeats: unknown key (move it above"),
        (POLICY + 'accepts = "triage"', "agents.billing: `accepts` must be one of"),
        (POLICY + 'tools = "get_*"', "agents.billing.tools: Input should be a valid list"),
        (POLICY + "colour = 1", "the keys are tools, hands_to"),
        (
            POLICY.replace("forbids", "forbid"),
            "constraints[1].forbid: unknown key (did you mean forbids?)",
        ),
        (POLICY.replace('id = "C1"', ""), "constraints[1].id: Field required"),
        (
            POLICY.replace("[[constraints]]", "[constraints]"),
            "constraints: write each as a table",
        ),
        (POLICY + '[[constraints]]\nid = "C1"', "Two different constraints"),
        (POLICY + '[[constraints]]\nid = "C2"\nwhen = "true"', "Constraint 'C2': forbids"),
        ("name = “support”", "not valid TOML: Invalid value (at line 1"),
        ("\nmax_hops =\xa02", r"(at line 2, column 11): 'max_hops =\xa02'"),
        (POLICY.encode("utf-16"), "Save it as UTF-8"),
        (POLICY.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_reported_with_the_file_the_key_and_the_cause(tmp_path, content, words):
    with pytest.raises(ConfigurationError) as caught:
        load(tmp_path, content)
    assert str(caught.value).startswith(f"{tmp_path / 'policy.toml'}: ")
    assert words in str(caught.value)


def test_a_file_that_is_missing_or_huge(tmp_path):
    with pytest.raises(ConfigurationError, match=r"none\.toml: No such file"):
        Guard.from_file(tmp_path / "none.toml")
    with pytest.raises(ConfigurationError, match="at most 10,000,000 bytes"):
        load(tmp_path, "#" * 10_000_001)


def test_the_published_schema_has_the_keys_that_are_loaded():
    def keys(schema):
        tables = {"": schema, **schema["$defs"]}
        return {
            name: (list(t["properties"]), t["additionalProperties"]) for name, t in tables.items()
        }

    assert keys(json.loads(read("docs/policy.schema.json"))) == keys(PolicyFile.model_json_schema())
