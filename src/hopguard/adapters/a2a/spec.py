"""What the adapter accepts, and where it attaches. This module doesn't import the SDK.

The SDK's plugins can't take the place of a wrapped client and executor: they are given when a
client or a handler is made, and the hook that sees a response swallows what it raises.
"""

from hopguard.adapters import Adapter, Patch, made_by

ADAPTER = Adapter(
    distribution="a2a-sdk",
    tested=">=1.4.1,<1.5",
    home=__package__,
    # Not all of a2a: an older release has an ASGI app of its own. A card's class names a2a_pb2.
    accepts=made_by("a2a.client", "a2a.server.agent_execution", "a2a.types", "a2a_pb2"),
    attach=".apps:attach",
    patches=[
        Patch(
            f"a2a.server.request_handlers:{handler}.__init__",
            ".cards:new_handler",
            reads=("agent_executor", "agent_card", "extended_agent_card"),
            entry=True,
            why="Only here does an executor meet the card that is to declare the extension.",
        )
        for handler in ("DefaultRequestHandlerV2", "LegacyRequestHandler")
    ],
)
