from tests.frameworks.langgraph.driver import driver
from tests.replay.frameworks import ReplayCases


class TestReplay(ReplayCases):
    driver = driver
