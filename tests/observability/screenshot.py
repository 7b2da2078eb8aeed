"""Redraws docs/jaeger.png: python -m tests.observability.screenshot"""

import tempfile

from tests.observability import servers

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state, servers.stack(state) as stack:
        with servers.app(stack.variables, service_name="shop", service_per_agent=True) as ask:
            trace_id = ask("loop slowly")["trace_id"]
        servers.eventually(lambda: [len(t["spans"]) for t in stack.search("shop", {})] == [16])
        size = {"width": 1200, "height": 705}
        with servers.browser_page(viewport=size, device_scale_factor=1.5) as page:
            page.goto(f"{stack.jaeger}/trace/{trace_id}")
            page.locator(".SpanBarRow--errorIcon").last.wait_for()
            # Widen the column of names.
            page.mouse.move(299, 230)
            page.mouse.down()
            page.mouse.move(380, 230, steps=5)
            page.mouse.up()
            page.mouse.move(0, 0)
            # Their font is on an outside host, so these icons would be empty boxes.
            page.add_style_tag(content=".anticon { visibility: hidden }")
            page.screenshot(path=servers.ROOT / "docs/jaeger.png")
