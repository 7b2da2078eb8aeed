from tests.frameworks.google_adk.driver import driver
from tests.replay.frameworks import ReplayCases


class TestReplay(ReplayCases):
    driver = driver
