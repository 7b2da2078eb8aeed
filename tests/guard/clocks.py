"""A clock for budgets, which moves only when it is told to."""


class Clock:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        self.time = self.monotonic = lambda: self.now
        for module in ("budget", "wire.tallies"):
            monkeypatch.setattr(f"hopguard.core.{module}.time", self)

    def advance(self, seconds):
        self.now += seconds
