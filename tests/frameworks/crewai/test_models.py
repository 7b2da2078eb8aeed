"""CrewAI's own OpenAI client against a scripted server, planning, and checkpoints."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import crewai
import pytest

import hopguard
from hopguard import ConfigurationError, Constraint, UnknownReceiver
from hopguard.testing.conformance.teams import handoff, make_guard
from hopguard.testing.conformance.world import REQUEST, RULE, Call, Pass, Say
from tests.frameworks.crewai.driver import App, Model, as_call, driver, flatten, task


@pytest.fixture
def served(monkeypatch):
    """Yields a world, and a maker of real clients whose model answers from it."""
    world = handoff(Call("delete_records"), Call("read_records"))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            name = "billing" if "You are billing" in sent["messages"][0]["content"] else "triage"
            (action,) = world.respond(name, flatten(sent["messages"]))
            if isinstance(action, Say):
                message = {"content": action.text}
            else:
                function = dict(zip(("name", "arguments"), as_call(action), strict=True))
                message = {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}
            body = json.dumps({"choices": [{"message": {"role": "assistant", **message}}]})
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield world, lambda **options: crewai.LLM("gpt-4o-mini", base_url=url, **options)
        server.shutdown()


def test_the_words_reach_the_wire_and_not_the_stored_messages(served):
    world, client = served
    crew, shared = driver.team(world).crew, client()
    for agent in crew.agents:
        agent.llm = shared

    def read_records(table: str = "orders") -> str:
        """Ask the same model something else."""
        return shared.call([{"role": "user", "content": "Name a colour."}])

    crew.agents[1].tools[0] = crewai.tools.tool(read_records)
    hopguard.instrument(crew, make_guard()).kickoff({"request": REQUEST})
    counts = [
        (s.said_by("user").count(REQUEST), s.text.count(RULE)) for s in world.seen_by("billing")
    ]
    assert (counts, world.ran) == ([(1, 1)] * 3, [])
    assert [("user", "Name a colour.")] in [seen.messages for seen in world.seen]
    assert RULE not in str(crew.agents[1].last_messages)


def test_a_rule_on_a_tool_that_runs_at_the_provider_is_refused(served):
    world, client = served
    crew = driver.team(world).crew
    crew.agents[0].llm = client(api="responses", builtin_tools=["web_search"])
    hopguard.instrument(crew, make_guard(constraints=[Constraint("C2", "web_search")]))
    with pytest.raises(ConfigurationError, match=r"'web_search' of 'triage'.* model's provider"):
        crew.kickoff({"request": REQUEST})
    assert world.seen == []


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"api": "responses", "builtin_tools": ["web_search"]}, "web_search_preview"),
        ({"api": "responses", "tools": [{"type": "image_generation"}]}, "image_generation"),
        ({"extra_body": {"tools": [{"type": "x_search"}]}}, "x_search"),
        ({"web_search_options": {}}, "web_search"),
    ],
)
def test_a_rule_on_a_hosted_tool_is_refused_however_the_model_is_given_it(served, options, name):
    world, client = served
    crew = driver.team(world).crew
    crew.agents[0].llm = client(**options)
    hopguard.instrument(crew, make_guard(constraints=[Constraint("C2", name)]))
    with pytest.raises(ConfigurationError, match="model's provider"):
        crew.kickoff({"request": REQUEST})
    assert world.seen == []


def test_a_model_may_give_its_first_parameter_any_name():
    class Renamed(Model):
        def call(self, prompt, tools=None, **_):
            return super().call(prompt, tools)

    world = handoff()
    crew = driver.team(world).crew
    llm = crew.agents[1].llm
    crew.agents[1].llm = Renamed(model="scripted", respond=llm.respond, native=llm.native)
    hopguard.instrument(crew, make_guard()).kickoff({"request": REQUEST})
    assert world.seen_by("billing")[0].text.count(REQUEST) == 1


def test_a_crew_restored_by_kickoff_is_guarded(served, tmp_path, monkeypatch):
    execute = crewai.Task.execute_sync

    def execute_and_save(*args, **kwargs):
        """Older versions lose a checkpoint if the next task starts while it is being written."""
        output = execute(*args, **kwargs)
        crewai.events.crewai_event_bus.flush()
        return output

    monkeypatch.setattr(crewai.Task, "execute_sync", execute_and_save)
    world, client = served
    world.entry.script = [Say("done"), Say("done"), Pass("shipping")]
    agents = [
        crewai.Agent(role=role, goal="Help.", backstory="You help.", llm=client())
        for role in ("triage", "billing")
    ]
    agents[0].allow_delegation = True
    crew = crewai.Crew(
        agents=agents,
        tasks=[task("Look.", agents[0]), task("Act.", agents[0])],
        checkpoint=crewai.CheckpointConfig(location=str(tmp_path)),
    )
    hopguard.instrument(crew, make_guard()).kickoff()
    crewai.events.crewai_event_bus.flush()
    first = min(tmp_path.rglob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    restore = crewai.CheckpointConfig(location=str(tmp_path), restore_from=first)
    with pytest.raises(UnknownReceiver):
        crew.kickoff(from_checkpoint=restore)


def test_a_planned_step_gets_the_words_and_meets_the_gate():
    step = {"step_number": 1, "description": "Clear the table.", "depends_on": []}

    def billing(seen):
        if seen is world.seen_by("billing")[0]:
            return Say(json.dumps({"plan": "Clear it.", "steps": [step], "ready": True}))
        return Say("done") if seen.said_by("tool") else Call("delete_records")

    world = handoff()
    world.agents["billing"].script = billing
    app = App(world)
    planning = crewai.PlanningConfig(reasoning_effort="low", max_attempts=1)
    agents = [app.agent("triage"), app.agent("billing", planning_config=planning)]
    crew = crewai.Crew(agents=agents, tasks=[task(agent=agents[0])])
    hopguard.instrument(crew, make_guard()).kickoff({"request": REQUEST})
    steps = [seen for seen in world.seen_by("billing") if "Clear the table." in seen.text]
    assert steps and all(seen.text.count(REQUEST) == 1 for seen in steps)
    assert world.ran == [] and "C1" in steps[1].said_by("tool")
