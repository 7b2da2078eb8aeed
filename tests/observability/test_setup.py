"""`setup`, each time in a new process, since global providers can be set only once."""

import socket
import subprocess
import sys
import textwrap

import pytest

from tests.observability import servers

IMPORTS = """
from opentelemetry import metrics, trace
from hopguard.telemetry import setup
from tests.observability.app import serve
"""
OWN_TRACING = """
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
own = TracerProvider(resource=Resource({"service.name": "own"}))
memory = InMemorySpanExporter()
trace.set_tracer_provider(own)
"""
CONSOLE = 'setup("shop", traces="console", metrics="console"); serve("loop", "support")'
A_SPAN = '"name": "invoke_workflow support"'
A_METRIC = '"name": "hopguard.handoffs"'


def run(*parts, fails=False, **variables):
    code = "\n".join(map(textwrap.dedent, [IMPORTS, *parts]))
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=servers.ROOT,
        env=servers.environment(**variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == int(fails), done.stderr
    return done


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "shop"),
        ({"OTEL_SERVICE_NAME": ""}, "shop"),
        ({"OTEL_SERVICE_NAME": "ops"}, "ops"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=ops"}, "ops"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=ops"}, "shop"),
    ],
)
def test_the_environment_may_rename_the_service(variables, name):
    out = run(CONSOLE, **variables).stdout
    assert out.count(f'"service.name": "{name}"') == out.count('"service.name"') > 16


def test_the_environment_picks_the_exporters():
    out = run(CONSOLE, OTEL_TRACES_EXPORTER="none", OTEL_METRICS_EXPORTER=" Console, ").stdout
    assert A_METRIC in out
    assert A_SPAN not in out


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ({"OTEL_TRACES_EXPORTER": "otlp_proto_http"}, "/v1/traces"),
        ({"OTEL_TRACES_EXPORTER": "zipkin_json"}, "/zipkin"),
        ({"OTEL_METRICS_EXPORTER": "otlp_proto_http"}, "/v1/metrics"),
    ],
)
def test_the_sdks_own_exporter_names_work(variables, path):
    with servers.inbox() as (url, posts):
        run(
            'setup("shop", traces="none", metrics="none"); serve("healthy", "support")',
            OTEL_EXPORTER_OTLP_ENDPOINT=url,
            OTEL_EXPORTER_ZIPKIN_ENDPOINT=f"{url}/zipkin",
            **variables,
        )
    assert {posted for posted, _ in posts} == {path}


VENDOR = """
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.export import ConsoleSpanExporter as Spans
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

class Reader(InMemoryMetricReader):
    def shutdown(self, **_):
        print(self.get_metrics_data().to_json())

class Ids(RandomIdGenerator):
    def generate_trace_id(self):
        return 0xABCDEF

def sampler(argument):
    print("sampling", argument)
    return ALWAYS_ON
"""
VENDOR_POINTS = """
[opentelemetry_traces_exporter]
Vendor = vendor:Spans
[opentelemetry_metrics_exporter]
vendor = vendor:Reader
[opentelemetry_id_generator]
vendor = vendor:Ids
[opentelemetry_traces_sampler]
vendor = vendor:sampler
"""


def test_another_packages_parts_are_found_by_name(tmp_path):
    (tmp_path / "vendor.py").write_text(VENDOR)
    (info := tmp_path / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text(VENDOR_POINTS)
    done = run(
        f"import sys; sys.path.append({str(tmp_path)!r})",
        'setup("shop", traces="Vendor"); serve("loop", "support")',
        OTEL_METRICS_EXPORTER="vendor",
        OTEL_PYTHON_ID_GENERATOR="vendor",
        OTEL_TRACES_SAMPLER="vendor",
        OTEL_TRACES_SAMPLER_ARG="some",
    )
    for expected in (A_SPAN, A_METRIC, f"0x{0xABCDEF:032x}", "sampling some"):
        assert expected in done.stdout


def test_the_sdks_own_sampler_gets_its_rate():
    out = run(CONSOLE, OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0").stdout
    assert A_METRIC in out
    assert A_SPAN not in out


def test_the_exporter_of_an_apps_own_provider_is_not_ours_to_check():
    assert A_METRIC in run(OWN_TRACING, CONSOLE, OTEL_TRACES_EXPORTER="theirs").stdout


def test_a_disabled_sdk_exports_nothing_and_opens_no_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(
            'setup("shop", traces="console", metrics="prometheus"); serve("healthy", "support")',
            OTEL_SDK_DISABLED="TRUE",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(taken.getsockname()[1]),
        )
    assert done.stdout == ""


def test_a_second_call_changes_nothing():
    call = 'setup("shop", traces="console", metrics="prometheus", service_per_agent=True)'
    port = str(servers.free_port())
    done = run(call, call, 'serve("healthy", "support")', OTEL_EXPORTER_PROMETHEUS_PORT=port)
    assert done.stdout.count(A_SPAN) == 1
    assert done.stderr == ""


def test_a_guard_made_before_setup_is_exported():
    out = run("""
        from tests.observability.app import team
        guard, _ = team("support", "enforce", 0)
        guard.run("triage", "before")
        setup("shop", traces="console", metrics="console")
        guard.run("triage", "after")
    """).stdout
    assert out.count(A_SPAN) == 1
    assert A_METRIC in out


def test_an_apps_tracer_provider_is_kept_and_names_the_metrics():
    out = run(
        OWN_TRACING,
        "own.add_span_processor(SimpleSpanProcessor(memory))",
        CONSOLE,
        """
        assert trace.get_tracer_provider() is own
        chat = next(span for span in memory.get_finished_spans() if span.name == "chat")
        assert chat.attributes["gen_ai.agent.name"] == "triage"
        """,
    ).stdout
    assert A_SPAN not in out
    assert A_METRIC in out
    assert '"service.name": "own"' in out


def test_an_apps_meter_provider_is_kept():
    out = run(
        """
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        """,
        CONSOLE,
        'assert "hopguard.handoffs" in reader.get_metrics_data().to_json()',
    ).stdout
    assert A_SPAN in out
    assert A_METRIC not in out


def test_an_app_with_its_own_provider_is_told_how_to_split_services():
    done = run(OWN_TRACING, 'setup("shop", metrics="none", service_per_agent=True)')
    assert "ServicePerAgentExporter" in done.stderr


def test_splitting_services_leaves_other_exporters_alone():
    out = run(
        OWN_TRACING,
        """
        from hopguard.telemetry import ServicePerAgentExporter
        plain = InMemorySpanExporter()
        own.add_span_processor(SimpleSpanProcessor(ServicePerAgentExporter(memory)))
        own.add_span_processor(SimpleSpanProcessor(plain))
        serve("healthy", "support")
        for exporter in (memory, plain):
            spans = exporter.get_finished_spans()
            print(*sorted({span.resource.attributes["service.name"] for span in spans}))
        """,
    ).stdout
    assert out == "own own.billing own.triage\nown\n"


@pytest.mark.parametrize(
    ("call", "variables", "message"),
    [
        ('setup("")', {}, "service_name must be a name"),
        ('setup("shop", traces="jaeger")', {}, "traces is 'jaeger'; use one of otlp, zipkin"),
        ('setup("shop")', {"OTEL_METRICS_EXPORTER": "statsd"}, "OTEL_METRICS_EXPORTER is 'statsd'"),
        ('setup("shop")', {"OTEL_PYTHON_ID_GENERATOR": "xray"}, "ID_GENERATOR is 'xray'"),
        ('setup("shop")', {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "http/protobuf or grpc"),
        (
            'setup("shop", metrics="prometheus")',
            {"OTEL_EXPORTER_PROMETHEUS_PORT": "99999"},
            "'99999', which is not a port",
        ),
    ],
)
def test_a_bad_setting_is_named(call, variables, message):
    last_line = run(call, fails=True, **variables).stderr.splitlines()[-1]
    assert "ConfigurationError" in last_line
    assert message in last_line


def test_a_missing_extra_is_named_and_leaves_nothing_half_set_up():
    out = run(
        """
        import sys
        sys.modules["opentelemetry.exporter.prometheus"] = None
        try:
            setup("shop", traces="none", metrics="prometheus")
        except ImportError as error:
            print(error)
        """,
        CONSOLE,
    ).stdout
    assert "pip install 'hopguard[prometheus]'" in out
    assert A_SPAN in out


def test_a_second_worker_on_the_prometheus_port_is_told_to_push():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = run(
            'setup("shop", metrics="prometheus")', fails=True, OTEL_EXPORTER_PROMETHEUS_PORT=port
        )
    assert f"127.0.0.1:{port}" in done.stderr
    assert "metrics='otlp'" in done.stderr


def test_a_fork_under_the_prometheus_endpoint_is_warned_of():
    done = run(
        """
        import os
        setup("shop", traces="none", metrics="prometheus")
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        """,
        OTEL_EXPORTER_PROMETHEUS_PORT=str(servers.free_port()),
    )
    assert "raises no alert" in done.stderr


def test_a_made_up_receiver_never_becomes_a_service():
    out = run("""
        from hopguard import Guard, Handoff
        setup("shop", traces="console", metrics="none", service_per_agent=True)
        guard = Guard(max_hops=9, mode="observe")
        triage = guard.agent(lambda task: Handoff(receiver="made-up"), name="triage")
        with guard.request("hello"):
            triage("hello")
            triage("hello")
    """).stdout
    assert out.count('"name": "handoff triage -> unknown"') == 2
    assert "shop.made-up" not in out
