"""KTO labels, however they are spelled, as booleans."""

import math
import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import Any

from trl_fused.data.errors import RowError, show

_WORDS = {
    **dict.fromkeys(("true", "yes", "desirable", "good", "positive", "pos"), True),
    **dict.fromkeys(("false", "no", "undesirable", "bad", "negative", "neg"), False),
}
# A comma before three digits may group thousands, so it is not read as a decimal comma.
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,(\d{1,2}|\d{4,})")


class LabelReader:
    """Reads the labels of one data set. With a threshold they are scores, desirable from the threshold up."""

    def __init__(self, threshold: float | None = None) -> None:
        if threshold is not None and not math.isfinite(threshold):
            raise ValueError(f"label_threshold is {threshold}. Pass a finite number.")
        self._threshold = threshold
        self._undesirable: float | None = None

    def __call__(self, value: Any) -> bool:
        meaning = _meaning(value)
        if self._threshold is not None:
            if not isinstance(meaning, float):
                raise RowError(f"label is {show(value)}, but label_threshold splits numbers. Correct it or drop that.")
            return meaning >= self._threshold
        if isinstance(meaning, bool):
            return meaning
        if meaning is None:
            raise RowError(f"label is {show(value)}. Write true/false, yes/no, 1/0 or 1/-1.")
        if meaning == 1:
            return True
        if meaning in (0, -1) and self._undesirable in (None, meaning):
            self._undesirable = meaning
            return False
        earlier = f", and an earlier one is {self._undesirable:.0f}" if meaning in (0, -1) else ""
        raise RowError(
            f"label is {show(value)}{earlier}. KTO needs two classes; to split scores, pass --label_threshold "
            "(label_threshold in load_preferences)."
        )


def _meaning(value: Any) -> bool | float | None:
    """The truth value or finite number that a label spells; None if it spells neither."""
    if isinstance(value, bool):
        return value
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        raise RowError(f"label is missing ({show(value)}). Fill it in or remove the row.")
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().casefold().replace("\N{MINUS SIGN}", "-")
        if value in _WORDS:
            return _WORDS[value]
        if _DECIMAL_COMMA.fullmatch(value):
            value = value.replace(",", ".")
    elif not isinstance(value, Real | Decimal):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
