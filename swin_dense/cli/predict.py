"""Run a trained model on images, folders and videos, and write overlays with COCO results or label maps."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import swin_dense
from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.errors import Stopped, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a path, a URL, hf://owner/repo, a model zoo name or an exported .onnx file')
    add('inputs', nargs='+', type=Path, metavar='input', help='images, videos, or folders to search for them')
    add('--out', required=True, type=Path, metavar='DIR', help='the folder to write to')
    add('--config', help='needed only for a checkpoint that does not hold its config')
    add('--score-threshold', type=float, default=0.3, metavar='T', help='lowest score to draw and list (default: 0.3)')
    add('--tile', type=int, metavar='SIZE', help='predict in tiles of this many pixels a side, for large images')
    add('--tile-overlap', type=float, default=0.25, metavar='SHARE', help='least overlap of tiles (default: 0.25)')
    add('--device', help='cpu, cuda, cuda:1, ... (default: the GPU if there is one)')
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.score_threshold <= 1:
        raise UserError(f'--score-threshold must be from 0 to 1, not {args.score_threshold}.')

    from swin_dense.apis.predict import Predictor, output_folder
    from swin_dense.apis.tiling import check_tiling
    from swin_dense.inference.jobs import plan_jobs

    if args.tile is not None:
        check_tiling(args.tile, args.tile_overlap)
    output_folder(args.out).claim([])
    jobs = plan_jobs(args.inputs, args.out, partial(print, file=sys.stderr))
    options = cfg_options(args) if args.cfg_options else None  # Reading them imports mmengine, which ONNX can spare.
    model = swin_dense.load(args.checkpoint, config=args.config, device=args.device, cfg_options=options)
    with _stopping_on_sigterm(f'Terminated. What was finished is recorded in {args.out}'):
        summary = Predictor(model, args.out, args.score_threshold, args.tile, args.tile_overlap).run(jobs)

    if summary.finished:
        found = '' if model.task == 'semantic' else f', objects found: {len(summary.objects)}'
        print(f'Images and frames predicted: {len(summary.finished)}{found}. The results are in {args.out}')
    if summary.failures:
        print(f'{len(summary.failures)} of {len(jobs)} files failed; see above.', file=sys.stderr)
    return 1 if summary.failures else 0


@contextmanager
def _stopping_on_sigterm(message: str) -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second one must not cut the records short.
        raise Stopped(number, message)

    usual = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
