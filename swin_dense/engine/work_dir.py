"""Making sure, before a run starts, that it will replace no file of the user's."""

import ast
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from PIL import Image

from swin_dense.config.tree import differences
from swin_dense.data.spec import Sample
from swin_dense.errors import UserError
from swin_dense.files import OutputFolder
from swin_dense.inference.result import JPEG_QUALITY
from swin_dense.weights.read import Checkpoint

CONFIG, RESUMED_CONFIG = 'config.py', 'config.resumed.py'
SUBMISSION = 'detections_test-dev2017_{}_results.json'
ERRORS, RESULTS, PER_IMAGE = 'errors.json', 'results.json', 'per_image.csv'
_REPORTS = ('log.txt', 'metrics.json', 'per_class.json', 'report.html')
_SUBMISSIONS = (SUBMISSION.format('bbox'), SUBMISSION.format('segm'))
_OUR_LOG = re.compile(rb'^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (Data: .* classes, |There is no .* to resume|\w+: /)', re.M)
# How the files begin that count as ours beside our log. A table to which the user has added a column does not.
_STARTS = {
    'split.json': rb'\{\n "train": \[',
    ERRORS: rb'\{"score_threshold": ',
    PER_IMAGE: rb'\xef\xbb\xbffile,image_id,[\w,]+(false_classes|missed_class)\r\n',
}
_REMEDY = 'choose another --work-dir'


def claim_for_training(work_dir: Path, previous: Checkpoint | None, detects: bool) -> Path:
    """Where the config goes. A run's own config may have been edited in order to resume it, and then stays."""
    outputs = OutputFolder(work_dir, _REMEDY)
    if not is_main_process():
        return work_dir / CONFIG
    outputs.claim([*_REPORTS, 'history.json', 'split.json', *[ERRORS] * detects], _earlier_run)
    outputs.claim([], lambda folder: _earlier_config(folder, previous))
    name = RESUMED_CONFIG if previous and not outputs.is_free(CONFIG) else CONFIG
    outputs.claim([name])
    if (best := work_dir / 'best.pth').exists():
        with best.open('rb') as file:
            if b'swin_dense' not in file.read(1 << 22):  # Its `meta` comes before the tensors.
                raise UserError(f'{best} is not from swin_dense, and would be replaced. Move it, or {_REMEDY}.')
    return work_dir / name


def claim_for_testing(work_dir: Path, test_dev: bool, detects: bool) -> None:
    names = ['log.txt', *_SUBMISSIONS] if test_dev else [*_REPORTS, PER_IMAGE, *[ERRORS, RESULTS] * detects]
    if is_main_process():
        OutputFolder(work_dir, _REMEDY).claim(names, _earlier_run)


def claim_for_pictures(show_dir: Path, samples: Sequence[Sample]) -> OutputFolder:
    outputs, sizes = OutputFolder(show_dir, 'choose another --show-dir'), {}
    for sample in samples:
        sizes[picture_name(sample)] = sample.width, sample.height
    if is_main_process():
        outputs.claim(sizes, lambda folder: _earlier_pictures(folder, sizes))
    return outputs


def picture_name(sample: Sample) -> str:
    return f'{sample.path.stem}_{sample.id}.jpg'  # The id keeps apart images of one name from different folders.


def _earlier_run(folder: Path) -> Iterator[str]:
    """The files of a run that left no manifest, each known by how it is written."""

    def content(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b''

    if has_log := _OUR_LOG.search(content('log.txt')):
        yield from ('log.txt', *_SUBMISSIONS)
    if has_log and f'{PER_IMAGE}, {RESULTS} and'.encode() in content('log.txt'):  # Anyone's results look alike.
        yield RESULTS
    if b'<section class="settings"><h2 id="settings">' in content('report.html'):
        yield from _REPORTS[1:]
    if content('history.json').startswith(b'{"training": ['):
        yield 'history.json'
    yield from (name for name, start in _STARTS.items() if has_log and re.match(start, content(name)))


def _earlier_config(folder: Path, previous: Checkpoint | None) -> list[str]:
    """config.py, if it is as a run wrote it: plain values without comments, and those of its checkpoint."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.Call):
            return {item.arg: value(item.value) for item in node.keywords}
        return [*map(value, node.elts)] if isinstance(node, ast.List | ast.Tuple) else ast.literal_eval(node)

    source = (folder / CONFIG).read_bytes()
    if not (previous or _OUR_LOG.search((folder / 'log.txt').read_bytes())) or re.search(rb'(^|\s)#', source):
        return []
    try:
        lines: list[Any] = ast.parse(source).body
        settings = {line.targets[0].id: value(line.value) for line in lines}
    except (SyntaxError, ValueError, AttributeError):
        return []
    settings.pop('custom_imports', None)
    # Release 0.1 wrote the file after a detector had handed its settings on to its heads.
    changes = differences(settings, previous.meta['config'], '') if previous else ()
    changed = any(not re.match(r'model\.\w+_head\.(train|test)_cfg ', change) for change in changes)
    changed |= 'experiment_name' not in settings
    return [] if changed else [CONFIG]


def _earlier_pictures(folder: Path, sizes: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    """The files that have a picture's name, its size, and the very compression that ours have."""
    Image.new('RGB', (1, 1)).save(ours := io.BytesIO(), 'JPEG', quality=JPEG_QUALITY)
    tables = Image.open(ours).quantization  # type: ignore[attr-defined]
    for name in (name for name in sizes if (folder / name).is_file()):
        with Image.open(folder / name, formats=['JPEG']) as image:
            if (image.size, getattr(image, 'quantization', None)) == (sizes[name], tables) and 'exif' not in image.info:
                yield name
