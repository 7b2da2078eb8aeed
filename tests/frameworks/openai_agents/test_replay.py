from tests.frameworks.openai_agents.driver import driver
from tests.replay.frameworks import ReplayCases


class TestReplay(ReplayCases):
    driver = driver
