"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, Patch, made_by

_APPS = {"strands:Agent": "prompt", "strands.multiagent:Swarm": "task"}
_APPS["strands.multiagent.graph:Graph"] = "task"
_METHODS = {"__call__": "call_app", "invoke_async": "invoke_app", "stream_async": "stream_app"}
_RUNS = "A hook runs in another thread than its caller, and only on an agent that we already know."

ADAPTER = Adapter(
    distribution="strands-agents",
    tested=">=1.62,<1.71",
    accepts=made_by("strands"),
    home=__package__,
    attach=".runs:attach",
    patches=[
        *(
            Patch(f"{app}.{method}", f".runs:{wrapper}", reads=(task,), entry=True, why=_RUNS)
            for app, task in _APPS.items()
            for method, wrapper in _METHODS.items()
        ),
        Patch(
            "strands.hooks:HookRegistry.invoke_callbacks_async",
            ".hooks:invoke_hooks",
            reads=("event",),
            entry=True,
            why="A hook of ours could not take back what it has shown to a hook that then raises.",
        ),
        Patch(
            "strands:Agent.add_middleware",
            ".hooks:add_middleware",
            entry=True,
            why="Middleware has no order, and ours must stay the last.",
        ),
        Patch(
            "strands.middleware:InvokeModelContext.__init__",
            ".models:before_middleware",
            reads=("agent", "messages"),
            why="No middleware can be put ahead of the app's own, which may redact.",
        ),
    ],
)
