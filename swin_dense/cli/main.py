"""Detection and segmentation with the Swin Transformer."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from swin_dense import __version__
from swin_dense.compat.grammar import import_yapf_in_turn
from swin_dense.compat.noise import hide_known_warnings
from swin_dense.compat.opencv import explain_missing_libraries
from swin_dense.errors import Stopped, UserError

COMMANDS = (
    *('demo', 'check-data', 'train', 'test', 'predict', 'export'),
    *('config', 'models', 'download', 'benchmark', 'complexity', 'doctor'),
)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser('swin-dense', description=__doc__)
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(metavar='COMMAND', required=True)
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = import_module(f'swin_dense.cli.{name.replace("-", "_")}')
        command = commands.add_parser(name, help=str(module.__doc__).splitlines()[0], description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    hide_known_warnings()
    import_yapf_in_turn()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors='backslashreplace')  # A name that the terminal cannot show must not end a run.
    try:
        with explain_missing_libraries():
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except UserError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader of the output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno is None:  # not the system's refusal, so a fault of the program
            raise
        place = f': {error.filename}' if error.filename else ''
        print(f'error: {error.strerror}{place}. Put that right, or choose another path.', file=sys.stderr)
        return 1
    except MemoryError:
        print('error: Out of memory. Use smaller images or batches, or close other programs.', file=sys.stderr)
        return 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print('Interrupted.', file=sys.stderr)
        return 130
