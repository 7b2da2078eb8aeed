from tests.frameworks.launched import check_under_the_launcher


def test_hopguard_run_guards_an_app_that_instruments_nothing(tmp_path):
    check_under_the_launcher("openai_agents", "agents.run", tmp_path)
