from hopguard.testing.conformance import Conformance
from tests.frameworks.praisonai.driver import LiteLLMDriver, driver


class TestConformance(Conformance):
    driver = driver


class TestConformanceThroughLiteLLM(Conformance):
    driver = LiteLLMDriver()
