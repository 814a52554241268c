"""Check a folder of labelled images: print its task, classes, counts and findings, and draw some samples."""

import argparse
import json
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_dense.cli.data_options import add_data_options, data_options
from swin_dense.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from swin_dense.data.spec import DatasetSpec, Sample

CELL_SIZE = 480
SAMPLES_PER_SPLIT = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('data', type=Path, metavar='DIR', help='the folder that holds the images and their labels')
    parser.add_argument('--json', action='store_true', help='print one JSON object instead of text')
    parser.add_argument(
        '--sheet', type=Path, metavar='FILE', help='the picture to write (work_dirs/check_data/DIR.jpg)'
    )
    parser.add_argument(
        '--compare-all', action='store_true', help='look for resized copies among all images, however large the set'
    )
    add_data_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.sheet and args.sheet.suffix.lower() not in ('.jpg', '.jpeg', '.png'):
        raise UserError(f'--sheet {args.sheet} must end in .jpg or .png.')
    if args.sheet and args.sheet.resolve().is_relative_to(args.data.resolve()):
        raise UserError(
            f'--sheet {args.sheet} is inside the data folder, which is never changed. Choose another place.'
        )

    from swin_dense.data.discover import read_folder
    from swin_dense.data.spec import Finding
    from swin_dense.data.summary import summarise
    from swin_dense.files import claim_output
    from swin_dense.report.draw import is_contact_sheet

    if args.sheet:
        claim_output(args.sheet, is_contact_sheet)
    try:
        spec = read_folder(args.data, **data_options(args))
    except UserError as error:
        if not args.json:
            raise
        finding = {'level': 'error', 'file': str(args.data), 'message': str(error)}
        print(json.dumps({'task': None, 'classes': [], 'splits': {}, 'findings': [finding]}, indent=2))
        return 1
    try:
        sheet = _write_sheet(spec, args.sheet)
    except UserError as error:
        # Damage inside a file shows only when it is decoded. A sheet that cannot be written is no fault of the data.
        sheet, file = None, getattr(error, 'file', None)
        spec.findings.append(Finding('error' if file else 'warning', str(file or spec.root), str(error)))
    summary = summarise(spec, args.compare_all)
    summary['sheet'] = str(sheet) if sheet else None
    print(json.dumps(summary, indent=2) if args.json else _as_text(summary))
    return int(any(finding['level'] == 'error' for finding in summary['findings']))


def _write_sheet(spec: 'DatasetSpec', path: Path | None) -> Path | None:
    from PIL import Image

    from swin_dense.data.bands import fit_reader
    from swin_dense.data.spec import Finding
    from swin_dense.data.summary import pick_samples
    from swin_dense.files import claim_output, write_output
    from swin_dense.report.draw import contact_sheet, is_contact_sheet

    errors = [finding for finding in spec.findings if finding.level == 'error']
    faulty = {str(spec.root / file) for error in errors for file in (error.file, *error.places)}
    pictures, captions = [], []
    sound = [sample.path for samples in spec.splits.values() for sample in samples if str(sample.path) not in faulty]
    reader = fit_reader(sound, SAMPLES_PER_SPLIT) if sound else None
    for split, samples in spec.splits.items():
        for sample in pick_samples(samples, SAMPLES_PER_SPLIT):
            if reader and faulty.isdisjoint(map(str, (sample.path, sample.mask_path))):
                pictures.append(_draw(spec, sample, reader.picture(sample.path)))
                captions.append(f'{split}: {sample.path.name}')
    if not pictures:
        return None
    if reader and reader.scaling:
        spec.findings.append(
            Finding('note', str(spec.root), f'The images hold {reader.kind}. Training reads them all.')
        )
    if path is None:
        path = Path('work_dirs', 'check_data', f'{spec.root.name}.jpg')
        if path.resolve().is_relative_to(spec.root):
            path = Path(tempfile.mkdtemp(prefix='swin_dense_'), path.name)
        claim_output(path, is_contact_sheet)
    with write_output(path) as file:
        form = 'PNG' if path.suffix.lower() == '.png' else 'JPEG'
        Image.fromarray(contact_sheet(pictures, captions)).save(file, form, quality=90)
    return path


def _draw(spec: 'DatasetSpec', sample: 'Sample', image: 'np.ndarray') -> 'np.ndarray':
    """Draw at the size of a cell, so that the names stay readable however large the image is."""
    import cv2
    import numpy as np

    from swin_dense.report.draw import draw_instances, draw_label_map
    from swin_dense.rle import resized_rle

    scale = CELL_SIZE / max(sample.width, sample.height)
    size = (max(1, round(sample.width * scale)), max(1, round(sample.height * scale)))
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    if spec.label_mapping and sample.mask_path:
        labels = cv2.resize(spec.label_mapping.read(sample.mask_path), size, interpolation=cv2.INTER_NEAREST)
        return draw_label_map(image, labels, spec.classes)
    objects = [item for item in sample.instances if not item.crowd]
    rles = [resized_rle(item.segmentation, scale, size) if item.segmentation else None for item in objects]
    boxes = np.array([item.box for item in objects]) * scale
    return draw_instances(image, boxes, [item.label for item in objects], spec.classes, rles=rles)


def _as_text(summary: dict[str, Any]) -> str:
    splits, classes = summary['splits'], summary['classes']
    unit = 'images' if summary['task'] == 'semantic' else 'objects'
    lines = [summary['root'], f'Task: {summary["task"]} ({summary["layout"]} layout)']
    for name, split in splits.items():
        objects = f', {split["objects"]} objects' if 'objects' in split else ''
        lines += [f'{name.capitalize()}: {split["images"]} images{objects}', *_size_lines(split)]
    heading = f'Class ({unit})'
    width = max(map(len, [heading, *classes]))
    shared = 'pixels' if summary['task'] == 'semantic' else 'objects'
    amounts = splits['train'][f'{shared}_per_class']
    total = sum(amounts.values()) or 1
    names = ''.join(f'{name:>9}' for name in splits)
    lines += ['', f'{"Label":>5}  {heading:<{width}}{names}   Share of training {shared}']
    for label, name in enumerate(classes):
        counts = ''.join(f'{split[f"{unit}_per_class"][name]:>9}' for split in splits.values())
        lines.append(f'{label:>5}  {name:<{width}}{counts}{amounts[name] / total:>9.1%}')
    lines.append('')
    for finding in summary['findings']:
        lines += [f'{finding["level"]}: {finding["file"]}', textwrap.indent(finding['message'], '    ')]
    if summary['sheet']:
        lines.append(f'Labelled samples: {summary["sheet"]}')
    errors = any(finding['level'] == 'error' for finding in summary['findings'])
    lines.append('The errors must be put right before training.' if errors else 'The data is ready for training.')
    return '\n'.join(lines)


def _size_lines(split: dict[str, Any]) -> list[str]:
    def span(values: dict[str, float]) -> str:
        low, middle, high = (f'{values[key]:.0f}' for key in ('min', 'median', 'max'))
        return low if low == high else f'{low} to {high} (median {middle})'

    lines = []
    if split['images']:
        lines.append(
            f'    Images: {span(split["image_sizes"]["width"])} wide, {span(split["image_sizes"]["height"])} high'
        )
    if (sizes := split.get('object_sizes')) and sizes['side']:
        bands = ', '.join(f'{sizes[band]} {band}' for band in ('small', 'medium', 'large'))
        lines.append(f'    Objects: {span(sizes["side"])} pixels across; {bands}')
    return lines
