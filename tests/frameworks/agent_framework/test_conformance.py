from hopguard.testing.conformance import Conformance
from tests.frameworks.agent_framework.driver import driver


class TestConformance(Conformance):
    driver = driver
