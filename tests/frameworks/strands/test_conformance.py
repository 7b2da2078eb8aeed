from hopguard.testing.conformance import Conformance
from tests.frameworks.strands.driver import AgentsAsTools, driver


class TestSwarm(Conformance):
    driver = driver


class TestAgentsAsTools(Conformance):
    driver = AgentsAsTools()
