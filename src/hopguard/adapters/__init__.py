"""The kit with which an adapter is declared, and reports its framework. See docs/adapters.md."""

from hopguard._runtime.pauses import Recent
from hopguard.adapters._kit.frames import Frames, holding
from hopguard.adapters._kit.handles import AgentRun, Run, ToolRun, current_runs, current_tools
from hopguard.adapters._kit.marks import (
    cannot_guard,
    copy_marks,
    mark,
    marks_of,
    require_same_guard,
    warn_once,
)
from hopguard.adapters._kit.model_calls import ModelInput
from hopguard.adapters._kit.models import HostedTool, hosted_tool_names, transfer_to_nobody
from hopguard.adapters._kit.patching import PatchedCall, patch, require
from hopguard.adapters._kit.pauses import PauseNotes
from hopguard.adapters._kit.spec import Adapter, Patch, made_by
from hopguard.adapters._kit.streams import arelay, relay
from hopguard.core.caches import CacheScope
from hopguard.core.corrections import result_for
from hopguard.core.errors import violation_in
from hopguard.core.hooks import HookPass
from hopguard.core.messages import user_turns
from hopguard.core.schemas import validated
from hopguard.telemetry._control_flow import declare_control_flow

__all__ = [
    "Adapter",
    "AgentRun",
    "CacheScope",
    "Frames",
    "HookPass",
    "HostedTool",
    "ModelInput",
    "Patch",
    "PatchedCall",
    "PauseNotes",
    "Recent",
    "Run",
    "ToolRun",
    "arelay",
    "cannot_guard",
    "copy_marks",
    "current_runs",
    "current_tools",
    "declare_control_flow",
    "holding",
    "hosted_tool_names",
    "made_by",
    "mark",
    "marks_of",
    "patch",
    "relay",
    "require",
    "require_same_guard",
    "result_for",
    "transfer_to_nobody",
    "user_turns",
    "validated",
    "violation_in",
    "warn_once",
]
