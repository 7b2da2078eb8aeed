import sys

import pytest

SOUND = """
from hopguard import Constraint, Guard

print("starting up")
guard = Guard(name="desk", max_hops=2, constraints=[Constraint(id="C1", forbids="erase_*")])

@guard.tool
def erase_all(): ...

@guard.agent(hands_to=["end"])
def triage(task): ...

@guard.agent(hands_to=[])
def end(task): ...
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (tmp_path / "checked_app.py").write_text
    sys.modules.pop("checked_app", None)


@pytest.mark.parametrize("target", ["checked_app:guard", "checked_app", "checked_app.py:guard"])
def test_a_sound_guard(app, command, target):
    app(SOUND)
    result = command("check", target)
    assert result.status == 0
    assert result.out == "Guard desk: no faults in 2 agents, 1 route, 1 constraint.\n"


def test_each_fault_is_listed(app, command):
    faulty = SOUND.replace("erase_*", "wipe_*").replace('["end"]', '["ned"]')
    app(faulty.replace("end(task)", "end(text)"))
    result = command("check", "checked_app:guard")
    assert result.status == 1
    for text in ("'wipe_*'", "'ned'", "'end' has no prompt", "3 faults"):
        assert text in result.out


def test_a_frameworks_tools_can_be_named(app, command):
    app(SOUND.replace("@guard.tool", ""))
    assert "--tools" in command("check", "checked_app").out
    assert command("check", "checked_app", "--tools", "read,erase_all").status == 0


def test_mermaid_is_alone_on_standard_output(app, command):
    app(SOUND + "guard.declare('a\"]\\n<b>', hands_to=['end', 'nobody'])")
    result = command("check", "checked_app", "--mermaid")
    assert result.out.splitlines() == [
        "flowchart LR",
        '    a0["triage"]',
        '    a1["end"]',
        '    a2["a#34;#93;#10;#60;b#62;"]',
        "    a0 --> a1",
        "    a2 --> a1",
    ]
    assert result.status == 1
    assert "'nobody'" in result.err


@pytest.mark.parametrize(("senders", "warns"), [(499, False), (500, True)])
def test_a_chart_past_mermaids_limit_gets_a_warning(app, command, senders, warns):
    app(SOUND + f"for n in range({senders}): guard.declare(f'w{{n}}', hands_to=['end'])")
    result = command("check", "checked_app", "--mermaid")
    assert (result.out.count("-->"), "maxEdges" in result.err) == (senders + 1, warns)


def test_a_file_inside_a_package(tmp_path, command):
    package = tmp_path / "checked_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "team.py").write_text(SOUND)
    (package / "app.py").write_text("from . import team")
    assert command("check", f"{package / 'app.py'}:team.guard").status == 0


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("", "absent:guard", "No module named 'absent'"),
        ("", "absent.py", "there is no file absent.py"),
        ("", ":guard", "cannot import"),
        ("guard = 3", "checked_app:guard", "not a Guard"),
        ("import hopguard\ng = hopguard.Guard(max_hops=1)", "checked_app", "Its guards: g."),
        ("import hopguard\nhopguard.Guard(max_hops=-1)", "checked_app", "checked_app.py, line 2"),
        ("raise SystemExit(0)", "checked_app", "SystemExit"),
        ("def (", "checked_app", "SyntaxError"),
    ],
)
def test_a_bad_target_gets_one_line(app, refusal, source, target, cause):
    app(source)
    assert cause in refusal("check", target)


def test_a_glob_is_no_agent_but_its_routes_are_drawn(app, command):
    declared = "guard.declare('w1'); guard.declare('w2'); guard.declare('w*', hands_to=['end'])"
    app(SOUND + declared)
    result = command("check", "checked_app", "--mermaid")
    assert result.status == 0
    assert result.out.splitlines()[3:] == [
        '    a2["w1"]',
        '    a3["w2"]',
        "    a0 --> a1",
        "    a2 --> a1",
        "    a3 --> a1",
    ]
    assert "The rules for 'w*' apply to 'w1', 'w2'." in result.err
    assert "no faults in 4 agents, 3 routes" in result.err


def test_a_glob_that_matches_nobody_is_said_but_is_no_fault(app, command):
    app(SOUND + "guard.declare('serch*', verbatim='withhold')")
    result = command("check", "checked_app")
    assert result.status == 0
    assert "'serch*' match no agent" in result.out


def test_a_fault_in_a_globs_rules(app, command):
    app(SOUND + "guard.declare('tri*', tools=['raed'])")
    result = command("check", "checked_app")
    assert result.status == 1
    assert "'raed', which matches no tool" in result.out


def test_a_role_with_brackets_is_an_agent(app, command):
    app(SOUND + "guard.declare('Analyst [EU]', hands_to=['end'])")
    out = command("check", "checked_app").out
    assert out == "Guard desk: no faults in 3 agents, 2 routes, 1 constraint.\n"
