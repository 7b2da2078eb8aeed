from hopguard.testing.conformance import Conformance
from tests.frameworks.crewai.driver import driver


class TestConformance(Conformance):
    driver = driver
