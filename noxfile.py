"""`nox` runs every check. `nox -s tests` needs nothing but Python; `nox -l` lists the rest."""

import os
import re
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"

PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
PYTEST = ["pytest", "pytest-timeout", "hypothesis"]
# Each adapter's module and its extra. Their pins conflict, so each has an environment of its own.
FRAMEWORKS = {
    "openai_agents": "openai-agents",
    "langgraph": "langgraph",
    "agent_framework": "agent-framework",
    "praisonai": "praisonai",
    "google_adk": "google-adk",
    "crewai": "crewai",
    "pydantic_ai": "pydantic-ai",
    "strands": "strands",
}
RIVALS = ["traceloop-sdk", "logfire", "openinference-instrumentation"]
CORE = ["tests/guard", "tests/properties", "tests/chains", "tests/plugin"]
# Frameworks differ in the Pythons that they support. All of them support this one.
PYTHON = "3.11"
each_framework = nox.parametrize("name", list(FRAMEWORKS), ids=list(FRAMEWORKS))


def install(session, extras="", *more):
    session.install(f".[{extras}]" if extras else ".", *PYTEST, *more)


def requirements(folder):
    return "-r", f"tests/{folder}/requirements.txt"


def pytest(session, *arguments, servers=False):
    env = {}
    if servers:
        found = session.run("bash", ".ci/install-servers", external=True, silent=True, stderr=None)
        env["PATH"] = os.pathsep.join([session.bin, found.strip(), os.environ["PATH"]])
    session.run("pytest", "-q", *arguments, *session.posargs, env=env)


def install_pinned(session, pins, extras, *more):
    """Install what the file ``pins`` names, and all else as it was on that file's date."""
    (date,) = re.findall(r"^# As of (\S+)$", Path(pins).read_text("utf-8"), re.MULTILINE)
    session.install("--exclude-newer", date, "-r", pins)
    install(session, extras, "-r", pins, *more)


def install_framework(session, name, release, *more):
    """``release`` is "floor" or "newest"."""
    pins = f"tests/frameworks/{name}/{release}.txt"
    install_pinned(session, pins, f"{FRAMEWORKS[name]},cel", *more)


@nox.session(python=PYTHON)
def lint(session):
    """ruff on all code, the layers of imports, and mypy on the source that needs no framework."""
    install(session, "otlp,zipkin,prometheus,cel,remote", "ruff", "mypy", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")
    session.run("mypy", "src", "--exclude", f"adapters/(a2a|mcp|{'|'.join(FRAMEWORKS)})")


@nox.session
def tests(session):
    """The library with no extra installed."""
    install(session, "", "pytest-xdist", "opentelemetry-exporter-otlp-json-file")
    commands = "tests/cli", "tests/replay", "--ignore", "tests/cli/test_report_jaeger.py"
    pytest(session, *CORE, *commands)


@nox.session(python=PYTHONS)
def pythons(session):
    """The library and its conditions on each supported Python."""
    install(session, "cel,remote", "pytest-xdist")
    pytest(session, *CORE, "tests/rules", "tests/replay")


@nox.session(python=PYTHONS[0], venv_backend="uv")
def oldest(session):
    """The same, on the oldest version of each dependency that we declare."""
    session.install(*PYTEST, "pytest-xdist")
    session.install("--resolution", "lowest-direct", "-e", ".[cel,remote]")
    pytest(session, *CORE, "tests/rules")


@nox.session(python=PYTHON)
def docs(session):
    """The examples and the manual, and installing from a wheel and from git."""
    install(
        session, "cel", "-r", "tests/frameworks/openai_agents/newest.txt", "mypy", "uv", "grimp"
    )
    pytest(session, "tests/examples", "tests/docs")


@nox.session(python=PYTHON)
def providers(session):
    """What we send a model, judged by the providers' own validators."""
    install(session, "", *requirements("providers"))
    pytest(session, "tests/providers")


@nox.session(python=PYTHON)
def load(session):
    """Ten thousand requests at once, forks, and other instrumentation."""
    install(session, "", *requirements("load"))
    pytest(session, "tests/load")


@nox.session(python=PYTHON, venv_backend="uv")
@each_framework
def framework(session, name):
    """One adapter on the newest release that we have tested, and mypy on it."""
    install_framework(session, name, "newest", "mypy")
    session.run("mypy", "--follow-imports=silent", f"src/hopguard/adapters/{name}")
    pytest(session, f"tests/frameworks/{name}")


@nox.session(python=PYTHON, venv_backend="uv")
@each_framework
def floor(session, name):
    """The same tests on the oldest release that we support."""
    install_framework(session, name, "floor")
    pytest(session, f"tests/frameworks/{name}", "-m", "not newest")


@nox.session(python=PYTHON, default=False)
@each_framework
def latest(session, name):
    """The same tests on the framework's latest release, whichever that is today."""
    install(session, f"{FRAMEWORKS[name]},cel", *requirements(f"frameworks/{name}"))
    pytest(session, f"tests/frameworks/{name}")


@nox.session(python=PYTHON)
def observability(session):
    """Real Jaeger, Chromium, rotel, Prometheus and Alertmanager, and how app servers exit."""
    servers = "rotel", "celery", "gunicorn", "uvicorn"
    install(session, "otlp,zipkin,prometheus,remote", *servers, "playwright", "psutil", "pyyaml")
    pytest(session, "tests/observability", "tests/cli/test_report_jaeger.py", servers=True)


@nox.session(python=PYTHON, venv_backend="uv")
def tracers(session):
    """Beside OpenInference, OpenLLMetry, Langfuse and logfire."""
    install_pinned(session, "tests/tracers/requirements.txt", "openai-agents")
    pytest(session, "tests/tracers")


@nox.session(python=PYTHON)
def remote(session):
    """Real services, Celery workers and Redis."""
    install(session, "remote,cel,zipkin", *requirements("remote"))
    pytest(session, "tests/remote", servers=True)


@nox.session(python=PYTHON, venv_backend="uv")
def a2a(session):
    """Real A2A servers, plain and on ADK, and mypy on the adapter."""
    install_pinned(
        session, "tests/protocols/a2a/newest.txt", "a2a,cel,otlp,zipkin,prometheus", "mypy"
    )
    session.run("mypy", "--follow-imports=silent", "src/hopguard/adapters/a2a")
    pytest(session, "tests/protocols/a2a", servers=True)


@nox.session(python=PYTHON, venv_backend="uv")
def mcp(session):
    """Real MCP servers, the SDK's and FastMCP's, and mypy on the adapter."""
    install_pinned(session, "tests/protocols/mcp/newest.txt", "mcp,cel,zipkin,prometheus", "mypy")
    session.run("mypy", "--follow-imports=silent", "src/hopguard/adapters/mcp")
    pytest(session, "tests/protocols/mcp", servers=True)


@nox.session(python=PYTHON)
def launcher(session):
    """`hopguard run` around real scripts, servers and workers, and the instrumentor."""
    install(session, "remote,otlp,zipkin,prometheus", *requirements("launcher"))
    pytest(session, "tests/launcher", servers=True)


@nox.session(python=PYTHON, default=False)
@nox.parametrize("rival", ["", *RIVALS], ids=["hopguard", *RIVALS])
def benchmark(session, rival):
    """What the guard costs, beside hand-written spans and other libraries' decorators."""
    # traceloop-sdk needs httpx, and doesn't declare it.
    session.install(*([".", rival, "httpx"] if rival else [".[cel]", "psutil"]))
    session.run(
        "python",
        "-m",
        "compileall",
        "-q",
        session.virtualenv.location,
        success_codes=[0, 1],
        silent=True,
    )
    if rival:
        session.run("python", "benchmarks/rivals.py", rival)
    else:
        session.run("python", "benchmarks/speed.py")
        session.run("python", "benchmarks/profile_hop.py")
        session.run("python", "benchmarks/launcher.py")


@nox.session(python=PYTHON, venv_backend="uv", default=False)
@each_framework
def model_calls(session, name):
    """The model calls that a two-agent loop makes, with and without the guard."""
    install_framework(session, name, "newest")
    session.run("python", "-m", "benchmarks.model_calls", name)


@nox.session(python=PYTHON, venv_backend="uv", default=False)
@each_framework
def adapters(session, name):
    """The CPU time of a framework's app, with and without the guard."""
    install_framework(session, name, "newest")
    session.run("python", "-m", "benchmarks.adapters", name)


@nox.session(python=PYTHON, venv_backend="uv", default=False)
def prompt_size(session):
    """The characters that a chat sends to its model, with and without the guard."""
    install_framework(session, "openai_agents", "newest")
    session.run("python", "benchmarks/prompt_size.py")
