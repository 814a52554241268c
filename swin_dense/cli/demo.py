"""Generate a small data set, fine-tune both lite models on it, and score and draw unseen images."""

import argparse
from itertools import count
from pathlib import Path

from swin_dense.cli.options import positive
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, metavar='DIR', help='a new folder (default: work_dirs/demo)')
    parser.add_argument('--iters', type=positive, default=100, metavar='N', help='steps for each model (default: 100)')
    parser.add_argument('--device', metavar='D', help='cpu, cuda, cuda:N, mps or xpu (default: a GPU if there is one)')


def run(args: argparse.Namespace) -> None:
    defaults = (Path('work_dirs', f'demo_{number}' if number > 1 else 'demo') for number in count(1))
    folder = args.work_dir or next(path for path in defaults if not path.exists())
    if folder.is_file() or any(folder.glob('*')):
        raise UserError(f'{folder} is not empty. Give --work-dir a new folder.')
    from swin_dense.apis.demo import demo

    demo(folder, args.iters, args.device)
