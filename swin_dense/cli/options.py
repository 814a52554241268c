"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from swin_dense.config.shipped import find_config
from swin_dense.errors import UserError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number of at least 1')
    return int(text)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """What `train` and `test` have in common."""
    parser.add_argument('--data', metavar='DIR', help="your data folder (default: the config's)")
    parser.add_argument('--work-dir', metavar='DIR', help='where the results go (default: under work_dirs/)')
    parser.add_argument('--device', metavar='D', help='cpu, cuda, cuda:N, mps or xpu (default: a GPU if there is one)')
    parser.add_argument(
        '--max-detections',
        type=positive,
        metavar='N',
        help="objects kept and scored in each image (default: the model's cap, usually 100)",
    )
    add_cfg_options(parser)


def check_run_paths(args: argparse.Namespace) -> None:
    """Fail before the seconds that importing PyTorch takes."""
    if args.config:
        find_config(args.config)
    if args.data and not Path(args.data).expanduser().is_dir():
        raise UserError(f'There is no data folder {args.data}. Give --data the folder that holds images and labels.')


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--runtime',
        choices=['openvino', 'onnxruntime'],
        help='for an .onnx file (default: the faster that is installed)',
    )


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='change the config, as in model.backbone.with_cp=True',
    )


def cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    """The overrides, with values read as mmengine's own tools read them."""
    from mmengine.config import DictAction

    for item in args.cfg_options:
        if '=' not in item:
            raise UserError(f'--cfg-options takes KEY=VALUE, not {item!r}.')
    parsed = argparse.Namespace(options=None)
    try:
        DictAction([], 'options')(argparse.ArgumentParser(), parsed, args.cfg_options)
    except AssertionError as error:
        raise UserError(f'Cannot read --cfg-options: {error}') from error
    return parsed.options
