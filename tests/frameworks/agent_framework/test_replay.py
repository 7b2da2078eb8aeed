from tests.frameworks.agent_framework.driver import driver
from tests.replay.frameworks import ReplayCases


class TestReplay(ReplayCases):
    driver = driver
