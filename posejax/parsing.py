"""Parsing of numeric fields in data files. Errors are `ValueError`s, to which the caller adds the location."""

import math
import re
from typing import Any


def parse_number(value: Any, field_name: str) -> float:
    """Return `value`, a number or its text with a decimal point or a decimal comma, as a finite float."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError(f"{field_name} is {value!r:.40}, which is not a finite number")
    return number


def parse_integer(value: Any, field_name: str) -> int:
    """Return `value`, an id or a count, as a non-negative integer. Spreadsheets and pandas write 6 as 6.0."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", value.strip()):
        raise ValueError(f"{field_name} is {value!r}, whose separator is ambiguous: write digits only")
    if not (number := parse_number(value, field_name)).is_integer() or number < 0:
        raise ValueError(f"{field_name} is {value!r}, which is not a non-negative integer")
    return int(number)
