"""Reads JSON documents from a stream, holding one at a time."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from hopguard.cli._errors import CommandError

CHUNK = 1 << 16  # bytes
_GZIP = b"\x1f\x8b"
_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_OTLP_LINE = '{"resourceSpans"'


def read_documents(file: BinaryIO, source: str, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """Yields each document with the number of its first line. They may span many lines."""
    pieces = _whole_lines(_text(_bytes(file, source, notes), source))
    decoder = json.JSONDecoder()
    text, start, line, any_read = "", 0, 1, False
    while True:
        blank = _BLANK.match(text, start)
        assert blank
        line += text.count("\n", start, blank.end())
        start = blank.end()
        try:
            document, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise CommandError(f"{source}, line {line}: nested too deeply.") from None
        except json.JSONDecodeError as error:
            # The text ends at a line break, and no token spans two lines. So only an error at the
            # very end means that more is needed. Doubling the text each time keeps a long document
            # from taking quadratic time.
            if error.pos == len(text) and (more := _take(pieces, len(text) - start)):
                text, start = text[start:] + more, 0
                continue
            rest = text[start:].rstrip()
            if not rest:
                return
            place = line + text.count("\n", start, error.pos)
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            fault = f"{source}, line {place}, column {error.colno}: not valid JSON ({cause})."
            in_lines = any_read or _OTLP_LINE.startswith(rest[: len(_OTLP_LINE)])
            if not (in_lines and _is_cut_short(rest, error)) or any(map(str.strip, pieces)):
                raise CommandError(fault) from None
            notes.append(f"{fault} Skipped this last line, which looks half written.")
            return
        except ValueError:
            raise CommandError(f"{source}, line {line}: a number is too long.") from None
        yield line, document
        line += text.count("\n", start, end)
        start, any_read = end, True


def _is_cut_short(line: str, error: json.JSONDecodeError) -> bool:
    """Whether this is one line of JSON that was cut short, not a whole line with a mistake."""
    at_end = error.msg.startswith("Unterminated string") or "}" not in error.doc[error.pos :]
    return at_end and line.startswith("{") and "\n" not in line


def _take(pieces: Iterator[str], length: int) -> str:
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (length := length - len(piece)) < 0:
            break
    return "".join(taken)


def _whole_lines(chunks: Iterator[str]) -> Iterator[str]:
    held: list[str] = []
    for chunk in chunks:
        lines, newline, rest = chunk.rpartition("\n")
        if newline:
            yield "".join([*held, lines, newline])
            held.clear()
        held.append(rest)
    yield "".join(held)


def _text(chunks: Iterator[bytes], source: str) -> Iterator[str]:
    """Decodes the chunks. A character cut in two by the file's end is dropped, as its line is."""
    decoder, done = None, 0
    for chunk in chunks:
        decoder = decoder or codecs.getincrementaldecoder(json.detect_encoding(chunk))()
        try:
            yield decoder.decode(chunk)
        except UnicodeDecodeError as error:
            raise CommandError(
                f"{source} is not UTF-8 text (byte {done + error.start}). Unpack it if it is "
                "compressed with anything but gzip, and export JSON, not protobuf."
            ) from None
        done += len(chunk)


def _bytes(file: BinaryIO, source: str, notes: list[str]) -> Iterator[bytes]:
    buffered = io.BufferedReader(file, CHUNK)  # type: ignore[type-var]
    try:
        packed = buffered.peek().startswith(_GZIP)
        read = gzip.GzipFile(fileobj=buffered).read1 if packed else buffered.read
        while chunk := read(CHUNK):
            yield chunk
    except EOFError:
        notes.append(f"{source} is a gzip file that ends too soon. Read it as far as it goes.")
    except (gzip.BadGzipFile, zlib.error) as error:
        raise CommandError(f"{source} is a damaged gzip file ({error}).") from None
    finally:
        if not file.closed:
            buffered.detach()  # or it would close standard input
