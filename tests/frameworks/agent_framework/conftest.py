import pytest

from tests.frameworks.agent_framework.driver import driver


@pytest.fixture(params=driver.styles)
def how(request):
    """The run style, for tests outside the conformance suite."""
    return request.param
