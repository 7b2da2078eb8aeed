"""collectors/stack.py."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import psutil

from tests.observability import servers


def processes(state):
    return [psutil.Process(int(file.read_text())) for file in state.glob("*.pid")]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_listens_on_loopback_only_and_stops_cleanly(tmp_path):
    state = tmp_path / "a folder"
    with servers.stack(state):
        started = processes(state)
        assert len(started) == 3
        hosts = {c.laddr.ip for process in started for c in process.net_connections()}
        assert hosts == {"127.0.0.1"}

        again = servers.script("start", "--free-ports", "--state", state)
        assert again.returncode == 1
        assert "already running" in again.stderr
        assert not any(map(ended, started))
    servers.eventually(lambda: all(map(ended, started)), seconds=5)
    assert "See you next time" in (state / "prometheus.log").read_text()

    with servers.stack(state) as restarted:
        assert restarted.promql("vector(1)")


def test_stop_spares_a_process_that_has_reused_a_pid(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        (tmp_path / "jaeger.pid").write_text(str(bystander.pid))
        servers.script("stop", "--state", tmp_path, check=True)
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


def test_a_server_that_fails_takes_the_others_down(tmp_path):
    done = servers.script("start", "--free-ports", "--state", tmp_path, "--page-url=not a url")
    assert done.returncode == 1
    assert "alertmanager exited" in done.stderr
    assert "URL" in done.stderr
    for file in tmp_path.glob("*.pid"):
        pid = int(file.read_text())
        servers.eventually(lambda pid=pid: not psutil.pid_exists(pid) or ended(psutil.Process(pid)))


def test_a_missing_program_is_named(tmp_path):
    done = servers.script("start", "--state", tmp_path, env={**os.environ, "PATH": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr.startswith("stack.py: jaeger-all-in-one is not on PATH; install")


def test_a_port_in_use_is_named(tmp_path):
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Someone's own Jaeger does just as well.
            held.enter_context(socket.create_server(("127.0.0.1", 16686)))
        done = servers.script("start", "--state", tmp_path)
    assert done.returncode == 1
    assert "port 16686 (jaeger) is in use" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_webhook_is_not_ignored_when_the_config_has_been_edited(tmp_path):
    shutil.copytree(servers.COLLECTORS, tmp_path / "copy", ignore=shutil.ignore_patterns(".state"))
    config = tmp_path / "copy/alertmanager/alertmanager.yml"
    config.write_text(config.read_text().replace("page.invalid", "pager.invalid"))
    command = [sys.executable, tmp_path / "copy/stack.py", "start", "--free-ports"]
    done = subprocess.run([*command, "--page-url=http://127.0.0.1/"], capture_output=True)
    assert done.returncode == 1
    assert b"drop --page-url" in done.stderr
