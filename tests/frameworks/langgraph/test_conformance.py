from hopguard.testing.conformance import Conformance
from tests.frameworks.langgraph.driver import driver


class TestConformance(Conformance):
    driver = driver
