from hopguard.testing.conformance import Conformance
from tests.frameworks.google_adk.driver import driver


class TestConformance(Conformance):
    driver = driver
