"""Every span, attribute and metric name.

The GenAI names are spelled out because their constants in the OpenTelemetry package are deprecated.
"""

# Values of OPERATION, and the first word of each span's name.
INVOKE_WORKFLOW = "invoke_workflow"
INVOKE_AGENT = "invoke_agent"
EXECUTE_TOOL = "execute_tool"
HANDOFF = "handoff"

OPERATION = "gen_ai.operation.name"
WORKFLOW_NAME = "gen_ai.workflow.name"
AGENT_NAME = "gen_ai.agent.name"
TOOL_NAME = "gen_ai.tool.name"
CONVERSATION_ID = "gen_ai.conversation.id"
ERROR_TYPE = "error.type"

SENDER = "hopguard.sender"
RECEIVER = "hopguard.receiver"
KIND = "hopguard.kind"
FIXED = "hopguard.fixed"  # handoff span: a step that the app's author fixed; set only when true
HOP = "hopguard.hop"
VERBATIM = "hopguard.verbatim"
# Agent span, in observe mode: what enforcing would have added to all of its prompts together.
WOULD_ADD = "hopguard.would_add.characters"
WOULD_ADD_WORDS = "hopguard.would_add.words"  # whether the user's words are among them
DIGEST = "hopguard.constraints.digest"
PATH = "hopguard.path"
PING_PONG = "hopguard.ping_pong"  # set only when true
OUTCOME = "hopguard.outcome"  # beside VIOLATION: stopped, blocked, corrected, fallback or observed
# What an agent itself has used, and on the workflow span, the whole request.
MODEL_CALLS = "hopguard.model_calls"
TOOL_CALLS = "hopguard.tool_calls"
TOKENS = "hopguard.tokens"
VIOLATION = "hopguard.violation"
MODE = "hopguard.mode"  # workflow span, and any span with a violation
SPANS = "hopguard.spans"  # workflow span: "handoffs" under Guard(spans="handoffs"), or else unset
CONSTRAINT = "hopguard.constraint"  # a span with a violation: the IDs concerned, comma-separated
APPROVAL = "hopguard.approval"  # tool span: approved, refused, timeout, error or no_approver
TOTAL_HOPS = "hopguard.hops"  # workflow span: what counted against max_total_hops
DEPTH = "hopguard.depth"  # workflow span: the most that counted against max_hops
LAST_ANSWER = "hopguard.last_answer"  # workflow span: it ended in fallback_message; only when true
# Workflow span: the request ended early, though not in an error. Each is set only when true.
CANCELLED = "hopguard.cancelled"  # by a cancellation, a dropped stream or an interrupt signal
PAUSED = "hopguard.paused"  # by a framework's pause, or another of its control-flow exceptions
# Workflow span: a run in another task that did not join the request around it. Set only when true.
SEPARATE = "hopguard.separate"
# Any span: JSON with the counts that `hopguard replay` needs. See core/witness.py.
REPLAY = "hopguard.replay"
TOOL_ALIASES = "hopguard.tool.aliases"  # tool span: a JSON list of its other names, if it has any

# Recorded only when the user opts in through CAPTURE_CONTENT.
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
REQUEST_TEXT = "hopguard.request"
REASON = "hopguard.reason"
TASK = "hopguard.task"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"

HANDOFFS = "hopguard.handoffs"
VIOLATIONS = "hopguard.violations"
LAST_VIOLATION = "hopguard.violation.last_time"
REQUEST_HOPS = "hopguard.request.hops"
LIMIT_USED = "hopguard.request.limit_used"

UNKNOWN = "unknown"  # a receiver or a tool that doesn't exist
NOBODY = "none"  # a metric label with no agent to name
OVERFLOW = "other"  # a metric label past the bound on label sets
