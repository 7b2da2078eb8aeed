import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SHOWN = {
    "A healthy handoff": ["triage > billing  finished after 1 hop", "calls find_invoice"],
    "A ping-pong": ["hop 3  REFUSED hop_limit  possible ping-pong", "HopLimitExceeded"],
    "An unknown receiver": ["shipping_agent  hop 1  REFUSED unknown_receiver", "'shipping'?"],
    "A narrowed request, restored": ["billing  request restored", "Refunded all 3"],
    "A dropped constraint": ["hop 2  REFUSED constraint_dropped (C3)"],
    "An edited constraint": ["hop 2  REFUSED constraint_altered (C1)", "SHA-256"],
    "An allowed and a blocked tool": ["read_records\n", "delete_records  REFUSED tool_blocked"],
    "A correction": ["shipping_agent  hop 1  CORRECTED unknown_receiver", "arrives tomorrow"],
    "A tool loop": ["find_order  x4", "find_order  REFUSED tool_loop", "4,500 tokens"],
    "A last answer": ["stopped with a last", "REFUSED hop_limit", 'answer  "Sorry'],
}


def demo(*program, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "FORCE_COLOR")}
    return subprocess.run(
        [*(program or [sys.executable, "-m", "hopguard"]), "demo"],
        env=environment | {"COLUMNS": "80", "PYTHONIOENCODING": "utf-8"} | variables,
        capture_output=True,
        encoding="utf-8",
        check=True,
    )


@pytest.fixture(scope="module")
def plain():
    return demo(Path(sys.executable).with_name("hopguard"))


def test_each_scene_shows_the_guard_at_work(plain):
    _, *parts = re.split(r"^\d+\. (.*)\n", plain.stdout, flags=re.M)
    scenes = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(scenes) == list(SHOWN)
    for title, texts in SHOWN.items():
        for text in texts:
            assert text in scenes[title]
    assert "REFUSED" not in scenes["A healthy handoff"]


def test_piped_output_is_clean(plain):
    assert plain.stderr == ""
    assert "\x1b" not in plain.stdout
    assert all(len(line) <= 80 and line == line.rstrip() for line in plain.stdout.splitlines())


def test_the_users_opentelemetry_settings_change_nothing(plain):
    variables = {
        "OTEL_SDK_DISABLED": "true",
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "3",
        "OTEL_ATTRIBUTE_COUNT_LIMIT": "1",
    }
    assert demo(**variables).stdout == plain.stdout


def test_a_windows_code_page_gets_ascii():
    assert demo(PYTHONIOENCODING="cp1252").stdout.isascii()


def test_no_command_prints_the_help(command):
    result = command()
    assert result.status == 0
    assert all(name in result.out for name in ("demo", "report", "check"))


def test_version(command):
    assert re.fullmatch(r"hopguard \d+\.\d+\S*\n", command("--version").out)
