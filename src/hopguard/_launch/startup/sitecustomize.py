"""Python runs this as it starts, because `hopguard run` puts its folder first on PYTHONPATH.

It may be a Python in which hopguard is not installed, so the watcher is loaded by its path.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_HERE = os.path.dirname(__file__)


def _watch() -> None:
    path = os.path.join(os.path.dirname(_HERE), "watcher.py")
    watcher = type(sys)("_hopguard_watcher")
    watcher.__file__ = path
    SourceFileLoader(watcher.__name__, path).exec_module(watcher)
    watcher.ImportWatcher().start()


def _run_the_shadowed_one() -> None:
    """Import any sitecustomize that ours hides, since Python loads only the first that it finds."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _watch()
    _run_the_shadowed_one()
