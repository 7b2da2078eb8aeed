"""The README's two commands, and the other ways to install, each in a new environment."""

import os
import shutil
import sys

import pytest

from tests.pages import ROOT, blocks, run

INSTALL, TEST = blocks("README.md", "sh")[:2]
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    listed = run(["git", "ls-files", "--cached", "--others", "--exclude-standard"], ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), listed.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def shell(tmp_path):
    run([sys.executable, "-m", "venv", "env"], tmp_path)
    env = {"PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}
    return lambda script, folder=tmp_path: run(["bash", "-ec", script], folder, env)


def test_the_two_commands(clone, shell):
    assert "possible ping-pong" in shell(INSTALL, clone)
    # The whole of that session runs beside this one, so here one file shows that it starts.
    assert " passed" in shell(f"{TEST.strip()} -- -k test_carried", clone)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_outside_the_checkout(clone, shell, source):
    if source == "wheel":
        shell("pip wheel --no-deps ./clone && pip install hopguard-*.whl")
    else:
        shell("git init && git add . && git -c user.name=t -c user.email=t@t commit -m t", clone)
        shell(f"pip install git+{clone.as_uri()}")
    shutil.rmtree(clone)
    assert "possible ping-pong" in shell("env/bin/hopguard demo")
    assert shell("ls env/lib/*/site-packages/hopguard/py.typed")
