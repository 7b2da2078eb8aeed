from tests.frameworks.agent_framework.driver import driver
from tests.frameworks.conformance import Conformance


class TestConformance(Conformance):
    driver = driver
