"""The largest row that is read."""

from typing import Any

from trl_fused.data.errors import RowError

MAX_ROW_SIZE = 16 * 2**20  # characters in a text file, bytes in an Arrow one; millions of tokens
MAX_DEPTH = 64

TOO_LARGE = (
    f"the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB. "
    "Look for an unclosed quote or bracket, or remove the row."
)
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise RowError(TOO_DEEP)
