from hopguard.testing.conformance import Conformance
from tests.frameworks.openai_agents.driver import driver


class TestConformance(Conformance):
    driver = driver
