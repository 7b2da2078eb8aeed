"""The files in collectors/, checked by their own tools where those can run without Docker."""

import json
import re
import subprocess

import pytest
import yaml

from hopguard.telemetry import _names as names
from tests.observability import servers


def load(file):
    return yaml.safe_load((servers.COLLECTORS / file).read_text())


def output(program, *arguments):
    command = [servers.program(program), *arguments]
    done = subprocess.run(command, cwd=servers.COLLECTORS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def services():
    return json.loads(output("docker-compose", "config", "--format=json"))["services"]


def test_promtool_accepts_the_config_and_the_alerts_pass_their_tests():
    assert "SUCCESS" in output("promtool", "check", "config", "prometheus/prometheus.yml")
    assert "SUCCESS" in output("promtool", "test", "rules", "prometheus/alerts_test.yml")


def test_compose_pins_every_image_and_publishes_on_loopback(services):
    assert set(services) == {"collector", "jaeger", "prometheus", "alertmanager", "grafana"}
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}


def test_every_file_that_a_container_is_told_to_read_is_mounted(services):
    for service in services.values():
        (file,) = re.findall(r'/etc/hopguard/([^"]+)', json.dumps(service))
        (folder,) = [v["source"] for v in service["volumes"] if v["target"] == "/etc/hopguard"]
        assert (servers.COLLECTORS / folder / file).is_file()


def test_each_server_sends_to_the_port_that_the_next_listens_on():
    collector, jaeger = load("otel-collector/config.yml"), load("jaeger/config.yml")
    (scrape,) = load("prometheus/prometheus.yml")["scrape_configs"]
    exporters = collector["exporters"]
    jaeger_listens = jaeger["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"]
    assert exporters["otlp_grpc"]["endpoint"] == jaeger_listens.replace("0.0.0.0", "jaeger")
    assert scrape["static_configs"][0]["targets"] == [
        exporters["prometheus"]["endpoint"].replace("0.0.0.0", "collector")
    ]


@pytest.mark.parametrize("file", ["otel-collector/config.yml", "jaeger/config.yml"])
def test_pipelines_use_exactly_the_components_defined(file):
    config = load(file)
    pipelines = config["service"]["pipelines"].values()
    for kind in ("receivers", "processors", "exporters"):
        used = {name for pipeline in pipelines for name in pipeline.get(kind, [])}
        assert used == set(config.get(kind, {}))


def test_tail_sampling_looks_for_the_attributes_that_we_set():
    policies = load("otel-collector/config.yml")["processors"]["tail_sampling"]["policies"]
    keys = {policy[policy["type"]].get("key") for policy in policies}
    assert {names.VIOLATION, names.PING_PONG} <= keys
