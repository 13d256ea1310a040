"""Reads the rows of a JSON array or of JSON Lines, one at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from trl_fused.data.errors import RowError, show
from trl_fused.data.limits import MAX_DEPTH, MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, check_depth
from trl_fused.data.text_file import check_encoding, has_surrogates

_CHUNK = 2**18
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # joined files have byte-order marks in the middle
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONGEST_TOKEN = 16  # a value that the buffer's end has cut fails at most this far before it, unless it is a string


class SpelledFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.10 does not become 1.1."""

    spelling: str

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {show(key)} appears twice in one object. Keep one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=SpelledFloat)


class JsonRows:
    """Iterates over the rows. `line` is where the row being read starts."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._buffer = ""
        self._at = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._at += 1
                continue
            row, end = self._decode()
            if row is not None and not isinstance(row, dict):
                raise RowError(f"found {show(row)} where a row should be. Each row must be a JSON object.")
            self._check(row, self._buffer[self._at : end])
            yield row or {}
            self._advance(end)
        if in_array:
            raise RowError("the file ends before the array's closing ']'. It may have been cut short.")

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        chunk = self._file.read(max(_CHUNK, len(rest)))
        if chunk:
            self._buffer, self._at = rest + chunk, 0
        return bool(chunk)

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._at)
            assert gap is not None
            self._advance(gap.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= _LONGEST_TOKEN:
                    if len(self._buffer) - self._at > MAX_ROW_SIZE:
                        raise RowError(TOO_LARGE) from None
                    if self._read_more():
                        continue
                raise self._explain(error) from None
            except RowError:
                raise
            except ValueError:  # Python's own limit on the digits of an integer
                raise RowError("a number has too many digits. Put it in quotes.") from None

    def _explain(self, error: json.JSONDecodeError) -> RowError:
        check_encoding(self._buffer[self._at : error.pos + 1])
        further = self._buffer.count("\n", self._at, error.pos)
        where = f" on line {self.line + further}" if further else ""
        near = self._buffer[max(self._at, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return RowError(
            f"the row is cut short or is not valid JSON ({cause}{where}, near {show(near)}). Correct or remove it."
        )

    @staticmethod
    def _check(row: Any, text: str) -> None:
        if len(text) > MAX_ROW_SIZE:
            raise RowError(TOO_LARGE)
        check_encoding(text)
        if text.count("{") + text.count("[") > MAX_DEPTH:
            check_depth(row)
        if _ESCAPED_SURROGATE.search(text) and has_surrogates(json.dumps(row, ensure_ascii=False)):
            raise RowError(r"the text has half of a character (a lone escape from \ud800 to \udfff). Remove it.")
