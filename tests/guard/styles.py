"""Each kind of function that a decorator takes, behind one plain call."""

import asyncio
import inspect

import pytest

STYLES = ["plain", "coroutine", "generator", "async_generator"]
every_style = pytest.mark.parametrize("style", STYLES)


def in_style(style, decorate, body):
    """Decorate ``body`` as a function of that kind, and return a call that runs it to its end."""

    async def coroutine(*args, **kwargs):
        return await asyncio.to_thread(body, *args, **kwargs)

    def generator(*args, **kwargs):
        yield body(*args, **kwargs)

    async def async_generator(*args, **kwargs):
        yield await coroutine(*args, **kwargs)

    kinds = dict(zip(STYLES, (body, coroutine, generator, async_generator), strict=True))
    guarded = decorate(kinds[style])
    return lambda *args, **kwargs: finished(guarded(*args, **kwargs))


def finished(result):
    async def read():
        return [item async for item in result][-1]

    if inspect.isgenerator(result):
        return [*result][-1]
    if inspect.isasyncgen(result):
        return asyncio.run(read())
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def tools(guard, *names, style="plain"):
    """Return a list of the calls that ran, and then each tool."""
    ran = []

    def tool(name):
        def body(*args, **kwargs):
            ran.append(name)
            if "fail" in args:
                raise OSError

        return in_style(style, guard.tool(name=name), body)

    return ran, *map(tool, names)


def run(how, guard, *args, **kwargs):
    return finished(getattr(guard, how)(*args, **kwargs))


both_loops = pytest.mark.parametrize("how", ["run", "arun"])
