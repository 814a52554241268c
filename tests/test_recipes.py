"""The README's first screen and docs/recipes.md, run with a shallow backbone, small images and two steps."""

import contextlib
import io
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from swin_dense.apis import train as training
from swin_dense.cli.main import main
from swin_dense.data.synthetic import make_instances
from swin_dense.swin.archs import ARCHS
from tests.scenes import write_scenes

ROOT = Path(__file__).parents[1]
RECIPES = dict(re.findall(r'^## (.*)\n((?:(?!## ).*\n)*)', (ROOT / 'docs/recipes.md').read_text(), re.M))


def run(page):
    """Commands and programs are run, and a block whose first line names a file is saved. Returns the variables."""
    variables = {}
    for language, code in re.findall(r'```(\w+)\n(.*?)```', page, re.S):
        if language == 'bash':
            for line in re.findall(r'^swin-dense (.*)', code, re.M):
                assert main(shlex.split(line, comments=True)) == 0, line
        elif name := re.match(r'# (\w+\.py)\n', code):
            Path(name[1]).write_text(code)
        else:
            exec(code, variables)
    return variables


def read(path):
    return json.loads(Path(path).read_text())


@contextlib.contextmanager
def quickly(folder):
    whole = training.train

    def train(config=None, *arguments, cfg_options=None, **options):
        stock = {'model.backbone.init_cfg': None, 'model.backbone.depths': [1] * 4}
        changes = stock if 'mmdet::' in str(config) else {'model.backbone.pretrained': None}
        changes |= {f'{stage}_dataloader.num_workers': 0 for stage in ('train', 'val')} | dict(cfg_options or {})
        options |= dict(image_size=96) if options.get('image_size') else {}
        return whole(config, *arguments, cfg_options=changes, **options | dict(minutes=None, epochs=None, iters=2))

    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setitem(ARCHS, 'tiny', ARCHS['tiny']._replace(depths=(1,) * 4))
        patch.setattr(training, 'train', train)
        yield


@pytest.fixture(scope='module')
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp('recipes')
    data = make_instances(folder / 'my_data', train=6, val=2, size=(64, 96), objects=(1, 2))
    shutil.copytree(data / 'val2017', folder / 'photos')
    shutil.copy(min((folder / 'photos').iterdir()), folder / 'street.jpg')
    for labels in shutil.copytree(data, folder / 'more_classes').glob('annotations/*.json'):
        content = read(labels)
        content['categories'].append(dict(id=99, name='new'))
        content['annotations'][0]['category_id'] = 99
        labels.write_text(json.dumps(content))
    write_scenes(folder / 'scenes', 0, train=4, val=2, size=(64, 64))
    with quickly(folder):
        run((ROOT / 'README.md').read_text().partition('\n## Figures')[0])
    yield folder
    shutil.rmtree(folder)


def served(variables):
    app, statuses = runpy.run_path('serve.py')['app'], []
    for body in (Path('street.jpg').read_bytes(), b'no image'):
        app({'wsgi.input': io.BytesIO(body), 'CONTENT_LENGTH': len(body)}, lambda status, _: statuses.append(status))
    return statuses == ['200 OK', '400 Bad Request'] and 'bbox_mAP' in read('runs/first/exported/metrics.json')


def said(run, text):
    return text in Path('runs', run, 'log.txt').read_text()


OUTCOMES = {
    'Rare classes': lambda _: 'ClassBalancedDataset' in Path('runs/rare/config.py').read_text(),
    'Small objects and large images': lambda _: len(read('tiled/images.json')['images']) == 2,
    'The learning rate and the length': lambda _: said('long', 'learning rate 5e-05'),
    'More bands': lambda variables: variables['labels'].shape == (64, 64) and said('bands', '5 bands of uint16'),
    'A new class': lambda _: 'new' in read('runs/second/per_class.json'),
    'More labels, from the model': lambda _: len(read('to_correct/annotations/instances_default.json')['images']) == 2,
    'Another model family': lambda _: 'RetinaHead' in Path('runs/retina/config.py').read_text(),
    'Experiment tracking': lambda _: all(any(Path('runs', x).rglob('events.out*')) for x in ('tracked', 'backends')),
    'A notebook': lambda variables: len(variables['counts']) == 2,
    'Serving an exported file': served,
}


def test_the_readme_and_every_recipe(home):
    """One test, so that one process makes the first run."""
    assert (home / 'street.overlay.jpg').exists() and list(RECIPES) == list(OUTCOMES)
    with quickly(home):
        for title, page in RECIPES.items():
            assert OUTCOMES[title](run(page)), title
