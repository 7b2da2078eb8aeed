import tests.frameworks.crewai.driver  # noqa: F401 - switches uploads off before CrewAI loads


def pytest_configure(config):
    # CrewAI reads its own deprecated fields thousands of times in a run of this folder.
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:crewai")
