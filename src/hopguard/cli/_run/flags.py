"""Finding the flags with which Python would never load our sitecustomize."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress

_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_SHELLS = ("sh", "bash", "dash", "zsh")
_SKIPPING = "IES"  # -I and -E ignore PYTHONPATH, and -S skips `site`


def skipping_flag(command: Sequence[str]) -> str | None:
    """Look at the command, at the ``#!`` line of its program, and into ``sh -c``."""
    words = [*_shebang(command[0]), *command]
    for place, word in enumerate(words):
        name, rest = os.path.basename(word), words[place + 1 :]
        if _PYTHON.fullmatch(name):
            return next((f"-{flag}" for flag in _flags(rest) if flag in _SKIPPING), None)
        if name in _SHELLS and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[0]):
            with suppress(ValueError):  # the shell will say what is wrong with it
                return skipping_flag(shlex.split(rest[1]) or [""])
    return None


def _flags(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the interpreter's own one-letter flags, which end where its program is named."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if not re.match(r"-\w", word):
            return
        for place, flag in enumerate(word[1:], 2):
            if flag in "cm":
                return
            if flag in "WX":  # its value is the rest of this word, or else the next word
                if place == len(word):
                    next(words, None)
                break
            yield flag


def _shebang(program: str) -> list[str]:
    with suppress(OSError), open(shutil.which(program) or "", "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline(512)).split()
    return []
