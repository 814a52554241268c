"""Score a checkpoint on the validation images."""

import argparse

from swin_dense.cli.data_options import add_data_options, data_options
from swin_dense.cli.options import add_run_options, add_runtime, cfg_options, check_run_paths
from swin_dense.weights.sources import check_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'first',
        metavar='[CONFIG] CHECKPOINT',
        help="a config file or a shipped config's name (default: the checkpoint's own); then a path, a URL, "
        'hf://owner/repo, a model zoo name or an exported .onnx file',
    )
    # With nargs='?', argparse would take no option between the two.
    parser.add_argument('second', help=argparse.SUPPRESS).required = False
    add_run_options(parser)
    parser.add_argument('--tta', action='store_true', help='merge predictions over several scales and a flip')
    parser.add_argument('--tile', type=int, metavar='SIZE', help='predict in tiles of this side; 0 for whole images')
    parser.add_argument('--show-dir', metavar='DIR', help='draw each prediction into this folder')
    parser.add_argument('--test-dev', action='store_true', help="write a submission for COCO's test-dev images")
    parser.add_argument('--precision', choices=['fp32', 'bf16', 'fp16'], help="default: the config's, or fp32")
    add_runtime(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    args.config, args.checkpoint = (args.first, args.second) if args.second else (None, args.first)
    check_run_paths(args)
    check_source(args.checkpoint)
    from swin_dense.apis.evaluate import evaluate

    names = [
        'work_dir',
        'data',
        'tta',
        'tile',
        'show_dir',
        'test_dev',
        'max_detections',
        'device',
        'precision',
        'runtime',
    ]
    options = {name: getattr(args, name) for name in names}
    evaluate(args.config, args.checkpoint, data_options=data_options(args), cfg_options=cfg_options(args), **options)
