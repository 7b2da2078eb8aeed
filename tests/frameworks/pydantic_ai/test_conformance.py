from hopguard.testing.conformance import Conformance
from tests.frameworks.pydantic_ai.driver import Instrumented, driver


class TestConformance(Conformance):
    driver = driver


class TestConformanceWithItsOwnSpans(Conformance):
    driver = Instrumented()
