"""Messages are written for the command line. For a caller in Python, their flags become the arguments' names."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from swin_dense.errors import Stopped, UserError, logger

_SWITCHES = ('resume', 'tta', 'test_dev', 'tensorboard', 'backbone')
# A flag is followed by its value or by the rest of the sentence, so a value is one of the kinds that flags take.
_VALUE = r'cpu|cuda|[bf][fp](?:16|32)|int8|boxes|instances|semantic|class|ignore|all|test|\d+|[A-Z]+|\S+\.json'
_FLAG = re.compile(
    rf'(?<![^\s(])--(?P<name>[a-z][a-z\d-]*)'
    rf'(?: (?P<key>[\w.]+)=(?P<setting>\S*[^\s,.)])| (?P<value>{_VALUE})\b)?(?: to the command| \(in Python, .*?\))?'
)


def in_python(text: str, names: Collection[str]) -> str:
    """Reword the flags that stand for one of the arguments `names`. Those of other commands stay."""

    def reword(match: re.Match[str]) -> str:
        name = match['name'].replace('-', '_')
        if name not in names:
            return match[0]
        if match['key']:
            return f'{name}={{{match["key"]!r}: {_literal(match["setting"])}}}'
        if match['value'] and not match['value'].isupper():  # unlike a placeholder, such as DIR
            return f'{name}={_literal(match["value"])}'
        return f'{name}=True' if name in _SWITCHES else f'`{name}`'

    return _FLAG.sub(reword, text)


@contextmanager
def naming_arguments(names: Collection[str]) -> Iterator[None]:
    """Reword the errors and the log of the block."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = in_python(record.getMessage(), names), None
        return True

    logger.addFilter(reword)
    try:
        yield
    except (UserError, Stopped) as error:
        error.args = (in_python(str(error), names),)
        raise
    finally:
        logger.removeFilter(reword)


def _literal(text: str) -> str:
    return text if re.fullmatch(r'True|False|None|N|[\d.]+', text) else repr(text)
