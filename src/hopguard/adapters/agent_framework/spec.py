"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, Patch, made_by

ADAPTER = Adapter(
    distribution="agent-framework-core",
    # Older releases write every error's text on their spans, and a violation may quote a model.
    tested=">=1.22,<1.27",
    companions={"agent-framework-orchestrations": ">=1.3.2,<1.5"},
    home=__package__,
    accepts=made_by("agent_framework", "agent_framework_orchestrations"),
    attach=".runs:attach",
    patches=[
        Patch(
            "agent_framework:Workflow._run_core",
            ".runs:run_core",
            reads=("message", "responses", "checkpoint_id"),
            entry=True,
            why="A workflow has no hooks. It counts as running while the stream from `run` is "
            "alive, so a wrapper around that stream would keep it busy after its reader has left.",
        ),
        Patch(
            "agent_framework:Workflow.cancel_pending_requests",
            ".runs:cancel_pending_requests",
            reads=("checkpoint_id",),
            entry=True,
            why="It lets the waiting agents carry on, and doesn't go through `run`.",
        ),
        Patch(
            "agent_framework:Workflow._run_workflow_with_tracing",
            ".runs:run_with_tracing",
            reads=("initial_executor_fn", "streaming"),
            why="Nothing public runs in the workflow's span before the first executor.",
        ),
        Patch(
            "agent_framework:Executor.execute",
            ".executors:execute",
            reads=("message", "source_executor_ids"),
            why="An executor's events come too late to stop it, and don't name its senders.",
        ),
        Patch(
            "agent_framework:RawAgent.run",
            ".agents:run",
            reads=("messages", "stream", "session", "options", "client_kwargs"),
            entry=True,
            why="Middleware must be put on each agent, and a workflow doesn't show them all.",
        ),
        Patch(
            "agent_framework._middleware:AgentMiddlewarePipeline.execute",
            ".middleware:around_agent",
            reads=("context",),
            why="Nothing public runs just before and after each of the app's middleware.",
        ),
        Patch(
            "agent_framework._middleware:ChatMiddlewarePipeline.execute",
            ".middleware:around_model",
            reads=("context",),
            why="Nothing public runs just before and after each of the app's middleware.",
        ),
        Patch(
            "agent_framework:BaseChatClient.get_response",
            ".models:get_response",
            reads=("messages", "client_kwargs"),
            why="Chat middleware runs before compaction, and what it adds is stored.",
        ),
        Patch(
            "agent_framework._tools:_process_model_function_calls",
            ".calls:process",
            reads=("response", "options", "execute_function_calls"),
            why="Middleware never sees a call of a tool that doesn't exist, and can't keep an "
            "agent running once its handoff has been refused.",
        ),
        Patch(
            "agent_framework:FunctionTool.invoke",
            ".tools:explain_refusal",
            reads=("tool_call_id",),
            why="The framework would tell the model only that the function failed.",
        ),
        Patch(
            "agent_framework:FunctionTool._invoke_function",
            ".tools:gate",
            reads=("call_kwargs",),
            why="Only here are the arguments final: past all middleware, and validated.",
        ),
    ],
    needs=[
        "agent_framework:BaseChatClient._inner_get_response",
        "agent_framework._sessions:is_local_history_conversation_id",
    ],
)
