"""Where COCO and ADE20K are published, and unpacking their archives."""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tqdm import tqdm

from swin_dense.errors import UserError
from swin_dense.weights.download import download

_COCO = 'http://images.cocodataset.org'
_STUFF = 'http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset'
_ADE20K = 'http://data.csail.mit.edu/places/ADEchallenge'


class Archive(NamedTuple):
    url: str
    product: str  # what the archive holds that shows it has been unpacked
    folder: str  # where it is unpacked, below the data root


ARCHIVES = {
    'coco_annotations': Archive(
        f'{_COCO}/annotations/annotations_trainval2017.zip', 'annotations/instances_val2017.json', 'coco'
    ),
    'coco_val': Archive(f'{_COCO}/zips/val2017.zip', 'val2017', 'coco'),
    'coco_train': Archive(f'{_COCO}/zips/train2017.zip', 'train2017', 'coco'),
    'coco_stuff': Archive(f'{_STUFF}/stuffthingmaps_trainval2017.zip', 'val2017', 'coco/stuffthingmaps'),
    'coco_test_list': Archive(
        f'{_COCO}/annotations/image_info_test2017.zip', 'annotations/image_info_test-dev2017.json', 'coco'
    ),
    'coco_test': Archive(f'{_COCO}/zips/test2017.zip', 'test2017', 'coco'),
    'ade20k': Archive(f'{_ADE20K}/ADEChallengeData2016.zip', 'ADEChallengeData2016', 'ade'),
}


def fetch(archive: Archive, root: Path, mirror: str | None = None) -> bool:
    """Download and unpack, unless that has been done. A zip file already in the folder is used, and kept."""
    folder, name = root / archive.folder, archive.url.rpartition('/')[2]
    product, file = folder / archive.product, folder / name
    if product.is_file() or any(product.glob('*')):
        return False
    supplied = file.exists()
    if not supplied:
        download(f'{mirror.rstrip("/")}/{name}' if mirror else archive.url, file)
    unpack(file, folder, archive.product)
    if not supplied:
        file.unlink()
    return True


def unpack(file: Path, folder: Path, product: str) -> None:
    """Unpack aside and then move into place, so that an interrupted run does not look finished."""
    try:
        with zipfile.ZipFile(file) as content, tempfile.TemporaryDirectory(prefix='.unpacking_', dir=folder) as aside:
            members = content.infolist()
            for member in members:
                path = PureWindowsPath(member.filename)  # understands both kinds of slash
                if path.anchor or '..' in path.parts:
                    raise zipfile.BadZipFile(f'{member.filename} would land outside the folder')
            needed, free = sum(member.file_size for member in members), shutil.disk_usage(folder).free
            if needed > free:
                raise UserError(f'{file} unpacks to {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free.')
            content.extractall(aside, tqdm(members, desc=f'unpacking {file.name}', unit='file', disable=None))
            if not Path(aside, product).exists():
                raise zipfile.BadZipFile(f'it does not hold {product}')
            _move_new(Path(aside), folder)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f'{file} is not the expected archive: {error}. Delete it and try again.') from error
    except OSError as error:
        raise UserError(f'Cannot unpack {file} into {folder}: {error.strerror or error}.') from error


def _move_new(source: Path, target: Path) -> None:
    """Merge one folder into another, in which existing files stay as they are."""
    for path in sorted(source.iterdir()):
        goal = target / path.name
        if path.is_dir() and goal.is_dir():
            _move_new(path, goal)
        elif not goal.exists():
            shutil.move(path, goal)
