import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

# The global provider, so that a framework's own spans show up beside ours.
_exporter = InMemorySpanExporter()
_provider = TracerProvider()
_provider.add_span_processor(SimpleSpanProcessor(_exporter))
trace.set_tracer_provider(_provider)


@pytest.fixture(autouse=True)
def spans():
    _exporter.clear()
    return _exporter


def pytest_generate_tests(metafunc):
    if "style" in metafunc.fixturenames and hasattr(metafunc.cls, "driver"):
        metafunc.parametrize("style", metafunc.cls.driver.styles)


def pytest_collection_modifyitems(items):
    for item in items:
        if driver := getattr(getattr(item, "cls", None), "driver", None):
            reason = driver.gaps.get(item.name) or driver.gaps.get(item.originalname)
            if reason:
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
