"""Run a trained model on images, folders and videos, and write overlays, results or a labelled data set."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from swin_dense.apis.load import load_model
from swin_dense.cli.options import add_cfg_options, add_runtime, cfg_options, positive
from swin_dense.errors import Stopped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a path, a URL, hf://owner/repo, a model zoo name or an exported .onnx file')
    add('inputs', nargs='+', type=Path, metavar='input', help='images, videos, or folders to search for them')
    add('--out', required=True, type=Path, metavar='DIR', help='the folder to write to')
    add('--config', help='needed only for a checkpoint that does not hold its config')
    add('--score-threshold', type=float, metavar='T', help="lowest score to keep (default: the model's own, or 0.3)")
    add('--max-detections', type=positive, metavar='N', help="most objects in an image (default: the model's cap)")
    add('--labels', choices=['coco', 'yolo', 'masks'], help='make --out a data set in this format, images included')
    add('--no-overlays', dest='overlays', action='store_false', help='draw no pictures')
    add('--tile', type=int, metavar='SIZE', help='predict in tiles of this many pixels a side; 0 for whole images')
    add('--tile-overlap', type=float, default=0.25, metavar='SHARE', help='least overlap of tiles (default: 0.25)')
    add('--batch-size', type=positive, metavar='N', help='images or tiles run at once (default: 8 on a GPU, else 1)')
    add('--precision', choices=['fp32', 'bf16', 'fp16'], help='default: fp32')
    add('--device', help='cpu, cuda, cuda:1, ... (default: the GPU if there is one)')
    add_runtime(parser)
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    from swin_dense.apis.predict import Predictor, output_folder
    from swin_dense.inference.base import Options
    from swin_dense.inference.jobs import plan_jobs

    options = Options(args.score_threshold, args.tile, args.tile_overlap, args.max_detections, args.batch_size)
    output_folder(args.out).claim([])
    jobs = plan_jobs(args.inputs, args.out, partial(print, file=sys.stderr))
    changes = cfg_options(args) if args.cfg_options else None  # Reading them imports mmengine, which ONNX can spare.
    model = load_model(args.checkpoint, args.config, args.device, changes, args.precision, args.runtime)
    predictor = Predictor(model, args.out, jobs, options, args.labels, args.overlays)
    with _stopping_on_sigterm(f'Terminated. What was finished is recorded in {args.out}'):
        summary = predictor.run()

    if capped := [record['file_name'] for record in summary.records if record.get('capped')]:
        cap = args.max_detections or model.detection_cap
        print(
            f'{len(capped)} of {len(summary.records)} images hit the cap of {cap} detections, such as {capped[0]}, '
            f'so objects may be missing. Raise it with --max-detections {3 * (cap or 0)}.',
            file=sys.stderr,
        )
    if summary.records:
        objects = f', objects found: {len(summary.objects)} with a score of at least {predictor.prediction.threshold:g}'
        found = '' if model.task == 'semantic' else objects
        print(f'Images and frames predicted: {len(summary.records)}{found}. The results are in {args.out}')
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
