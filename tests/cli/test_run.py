"""`hopguard run` around programs that use no framework. tests/launcher has those that do."""

import json
import os
import pty
import signal
import subprocess
import venv

import pytest

from hopguard.cli._run.flags import skipping_flag
from tests.launching import (
    HOPGUARD,
    NO_AGENT,
    PYTHON,
    command,
    launch,
    policy_in,
    refusal,
)

RAN = [PYTHON, "-c", "print('ran')"]
DECORATED = """
import hopguard
guard = hopguard.Guard(max_hops=2)
guard.agent(lambda task: hopguard.Handoff("billing", reason="a secret"), name="triage")
guard.agent(lambda task: "done", name="billing")
guard.run("triage", "a secret")
"""
COUNTS_SIGNALS = """
import signal, sys, time
got = []
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
print("got", got)
"""
AS_ON_MACOS = (
    "import signal, sys; del signal.sigtimedwait; from hopguard.cli import main; sys.exit(main())"
)
each_waiter = pytest.mark.parametrize(
    "hopguard", [HOPGUARD, [PYTHON, "-c", AS_ON_MACOS]], ids=["knows_senders", "guesses"]
)


def test_streams_arguments_and_the_exit_status_pass_through():
    code = "import sys; print(input(), sys.argv[1:]); print('e', file=sys.stderr); sys.exit(7)"
    done = launch("--", PYTHON, "-c", code, "--policy", "a b", "--", "-I", stdin="hello\n")
    assert (done.returncode, done.stdout) == (7, "hello ['--policy', 'a b', '--', '-I']\n")
    assert done.stderr.startswith(f"e\nhopguard: {NO_AGENT}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_dies_of_the_signal_that_the_command_died_of(number):
    assert (
        launch(PYTHON, "-c", f"import os; os.kill(os.getpid(), {number:d})").returncode == -number
    )


@each_waiter
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_passed_on_once(hopguard, number):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*hopguard, "run", PYTHON, "-c", COUNTS_SIGNALS], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.stdout.read() == f"got [{number:d}]\n"
    assert process.returncode == 0


@each_waiter
def test_ctrl_c_at_a_terminal_arrives_once(hopguard):
    ours, theirs = pty.openpty()
    words = ["setsid", "--ctty", *hopguard, "run", PYTHON, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(words, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.write(ours, b"\x03")
        assert process.stdout.read() == "got [2]\n"
    os.close(ours), os.close(theirs)


def test_a_process_with_no_framework_imports_none_of_hopguard(tmp_path):
    code = "import sys; print(sorted({m.split('.')[0] for m in sys.modules}))"
    plain = set(eval(command(PYTHON, "-c", code).stdout))
    launched = set(eval(launch("--policy", policy_in(tmp_path), PYTHON, "-c", code).stdout))
    cheap = {"_hopguard_watcher", "sitecustomize", "importlib", "warnings", "__future__"}
    assert launched - plain <= cheap


def test_the_apps_own_sitecustomize_still_runs_and_its_path_is_unchanged(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'theirs'")
    app = [PYTHON, "-c", "import sys, sitecustomize; print(sitecustomize.WHOSE, sys.path)"]
    plain = command(*app, PYTHONPATH=str(tmp_path)).stdout
    assert plain.startswith("theirs")
    assert launch(*app, PYTHONPATH=str(tmp_path)).stdout == plain


@pytest.mark.parametrize("module", ["agents.py", "agents/__init__.py"])
def test_an_apps_own_module_called_agents_is_left_alone(tmp_path, module):
    (tmp_path / module).parent.mkdir(exist_ok=True)
    (tmp_path / module).write_text("print('mine')")
    done = launch(
        "--policy", policy_in(tmp_path), PYTHON, "-c", "import agents, hopguard.cli", cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "mine\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_hop = 3", "did you mean max_hops?"),
        ("max_hops = ", "not valid TOML"),
        ("", "max_hops: set it"),
        ('max_hops = 3\nprompt = "q"', "move it under [run]"),
        ('max_hops = 3\nkeys = ["k"]', "set HOPGUARD_KEYS"),
        ('max_hops = 3\n[run]\npromt = "q"', "did you mean prompt?"),
        ('max_hops = 3\n[run]\nhosts = ["billing"]', "Set HOPGUARD_KEYS"),
        ("max_hops = 3\n[run]\nrequire_envelope = true", "Set HOPGUARD_KEYS"),
    ],
)
def test_a_bad_policy_is_refused_before_the_command_runs(tmp_path, text, cause):
    assert cause in refusal(launch("--policy", policy_in(tmp_path, text), *RAN))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name the command"),
        (["--policy", "gone.toml", *RAN], "'gone.toml' is not a file"),
        (["--policy", "", *RAN], "'' is not a file"),  # a shell variable that was never set
        (["--record", "no/such/traces.jsonl", *RAN], "Can't record to"),
        (["--record", "app.py", *RAN], "holds something other than a recording"),
        (["--record", "python", "app.py"], "there is no such program"),
        (["app.py"], "Try: hopguard run python app.py"),
        ([PYTHON, "-I", "app.py"], "-I would skip hopguard"),
    ],
)
def test_a_bad_command_line_is_refused(tmp_path, arguments, cause):
    (tmp_path / "app.py").write_text("print('ran')")
    assert cause in refusal(launch(*arguments, cwd=tmp_path))
    assert (tmp_path / "app.py").read_text() == "print('ran')"
    assert os.listdir(tmp_path) == ["app.py"]


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("python -I app.py", "-I"),
        ("/usr/bin/python3.12 -uE app.py", "-E"),
        ("uv run python -W ignore -X dev -S app.py", "-S"),
        ("python -Im app", "-I"),
        ("python app.py -I", None),
        ("python -m app -E", None),
        ("python -uc -I", None),
        ("python -WIgnore -s app.py", None),
        ("python app.py python -I", None),
        ("celery worker -E", None),
    ],
)
def test_only_the_interpreters_own_flags_count(line, flag):
    assert skipping_flag(line.split()) == flag
    assert skipping_flag(["sh", "-ec", f"cd app && {line}"]) == flag


def test_a_flag_in_a_scripts_first_line_is_refused(tmp_path):
    (script := tmp_path / "serve").write_text(f"#!{PYTHON} -E\nprint('ran')")
    script.chmod(0o755)
    assert "-E would skip hopguard" in refusal(launch(script))


def test_a_python_without_hopguard_runs_anything_but_a_framework(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "crewai.py").touch()  # it is refused by its name, before anything is read from it
    bare, policy = tmp_path / "bare/bin/python", ["--policy", policy_in(tmp_path)]
    assert launch(*policy, bare, "-c", "print('ran')").stdout == "ran\n"
    app = [bare, "-c", "import crewai; print('ran')"]
    assert "Install hopguard in that" in refusal(launch(*policy, *app, cwd=tmp_path))
    observed = launch(*policy, "--observe", *app, cwd=tmp_path)
    assert (observed.stdout, "Install hopguard in that" in observed.stderr) == ("ran\n", True)


def test_an_apps_own_decorators_are_recorded_and_drawn_and_a_second_run_adds_to_the_file(tmp_path):
    traces = tmp_path / "traces.jsonl"
    for _ in range(2):
        done = launch("--record", traces, PYTHON, "-c", DECORATED)
        assert "triage > billing" in done.stderr and NO_AGENT not in done.stderr
    assert "secret" not in traces.read_text()
    assert "2 chains" in command(*HOPGUARD, "report", traces).stdout


def test_agents_under_the_apps_own_guard_dont_pass_for_an_enforced_policy(tmp_path):
    assert NO_AGENT in launch("--policy", policy_in(tmp_path), PYTHON, "-c", DECORATED).stderr


def test_a_policy_that_only_observes_says_so(tmp_path):
    policy = policy_in(tmp_path, 'max_hops = 3\nmode = "observe"')
    assert "nothing will be stopped" in launch(*RAN, HOPGUARD_POLICY=str(policy)).stderr


def test_many_processes_write_whole_lines(tmp_path):
    (tmp_path / "app.py").write_text(DECORATED + 'for _ in range(199): guard.run("triage", "x")')
    several = f"for n in 1 2 3 4; do {PYTHON} app.py 2>/dev/null & done; wait"
    launch("--record", "traces.jsonl", "sh", "-c", several, cwd=tmp_path)
    lines = (tmp_path / "traces.jsonl").read_text().splitlines()
    assert len([json.loads(line) for line in lines]) == 4 * 200 * 4


def test_an_exporter_that_is_missing_is_named_and_the_recording_goes_on(tmp_path):
    traces = tmp_path / "traces.jsonl"
    done = launch("--record", traces, PYTHON, "-c", DECORATED, OTEL_TRACES_EXPORTER="nosuch")
    assert done.stderr.count("no traces are exported. OTEL_TRACES_EXPORTER is 'nosuch'") == 1
    assert "billing" in traces.read_text()
