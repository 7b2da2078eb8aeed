from tests.frameworks.pydantic_ai.driver import driver
from tests.replay.frameworks import ReplayCases


class TestReplay(ReplayCases):
    driver = driver
