"""Tables as CSV files that a spreadsheet opens without running or changing the names in them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from swin_dense.files import write_output

_MONTH = '(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(r?uary|ch|il|e|y|ust|ober|ember)?'
# Text that a spreadsheet would take for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(
    rf"[=+\-@#'\s].*|[\W\d]+(e[+-]?\d+|[ap]m)?|true|false|{_MONTH}\W*\d[\W\d]*|\d+\W*{_MONTH}[\W\d]*", re.I | re.S
)
# Where the comma is the decimal mark, a spreadsheet starts a new cell at these, in spite of the quotes.
_INNER_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[\s"]*[=+\-@])')
_LONGEST_NUMBER = 10**15  # A spreadsheet keeps 15 digits.


def write_sheet(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """The rows have the same keys. None becomes an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(_cell, row.values()) for row in rows)])
    with write_output(path) as file:
        file.write(text.getvalue().encode('utf-8-sig', 'backslashreplace'))  # Excel needs the mark to read UTF-8.


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, int) and abs(value) >= _LONGEST_NUMBER:
        value = str(value)
    if not isinstance(value, str):
        return value
    return "'" * bool(_NOT_TEXT.fullmatch(value)) + _INNER_FORMULA.sub("'", value)
