"""List the shipped configs, or write one out in full to start your own from."""

import argparse
from pathlib import Path

from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.config.shipped import find_config, shipped_configs
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', nargs='?', help='a config file, or the name of a shipped config')
    parser.add_argument('out', metavar='OUT.py', nargs='?', type=Path, help='default: my_CONFIG.py')
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    if not args.config:
        print('\n'.join(shipped_configs()))
        return
    path = find_config(args.config)
    out = args.out or Path(f'my_{path.name}')
    if out.exists() or out.suffix != '.py':
        raise UserError(f'Cannot write {out}: name a new file that ends in .py.')
    from swin_dense.config.read import read_config
    from swin_dense.config.write import config_text
    from swin_dense.files import write_atomically

    config = read_config(args.config, cfg_options(args))
    config.pop('experiment_name')  # The new file's name takes its place.
    with write_atomically(out) as file:  # Not listed as an output: from now on it is the user's.
        file.write(config_text(config).encode())
    print(f'Wrote {out}')
