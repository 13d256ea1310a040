"""Opens a text file however it was encoded and compressed."""

import gzip
import io
import json
import re
from pathlib import Path
from typing import TextIO

from trl_fused.data.errors import RowError

_SURROGATE = re.compile("[\ud800-\udfff]")


def open_text(path: Path) -> TextIO:
    """UTF-8, -16 or -32, gzipped or not, with every line end read as a newline.

    Bytes that don't decode come through as surrogates, for `check_encoding` to refuse once their line is known.
    """
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    opener = gzip.open if compressed else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(opener(path, "rb"), encoding=encoding, errors=errors)


def has_surrogates(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def check_encoding(text: str) -> None:
    # Older encodings cannot be told apart by their bytes, and a wrong guess would train on garbled text.
    if has_surrogates(text):
        raise RowError("the text is not valid UTF-8 or UTF-16. Save the file as UTF-8 (in Excel: 'CSV UTF-8').")
