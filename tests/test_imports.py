"""Imports point one way, and the light parts stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / 'swin_dense'
# A module may import from its own entry and from those before it. docs/architecture.md has the same order.
ORDER = """
    __version__ errors wording files config.tree config.shipped rle ops swin.layers fast compat swin weights report data
    inference.result inference.uncertainty apis.tiling inference.threads inference.video inference.jobs
    inference.inputs inference.base inference.export fast.layers backbone fast.twins fast.det fast.seg fast.trial.cases
    config engine det seg apis.build inference apis
    benchmark cli __main__
""".split()  # noqa: SIM905
LIBRARIES = {
    'mmdet': {'det', 'fast.det', 'benchmark'},
    'mmseg': {'seg', 'fast.seg', 'benchmark'},
    'mmcv': {'compat', 'fast.layers', 'fast.det', 'engine', 'det', 'seg'},
    'mmengine': {'compat', *ORDER[ORDER.index('fast.layers') :]},
}


def entry(parts):
    """The longest entry of ORDER that holds a module."""
    return next(name for length in range(len(parts), 0, -1) if (name := '.'.join(parts[:length])) in ORDER)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split('.') for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split('.'), alias.name] for alias in node.names)


def test_imports_point_downwards():
    wrong = []
    for path in set(PACKAGE.rglob('*.py')) - {PACKAGE / '__init__.py'}:
        home = entry(path.relative_to(PACKAGE).with_suffix('').parts)
        allowed = set(ORDER[: ORDER.index(home) + 1])
        if home not in ('benchmark', 'fast.trial.cases'):
            allowed -= {'det', 'seg', 'fast.det', 'fast.seg'} - {home, f'fast.{home}'}  # reached through `tasks` only
        for library, *rest in imports(path):
            upwards = library == 'swin_dense' and rest and entry(rest) not in allowed
            if upwards or home not in LIBRARIES.get(library, {home}):
                wrong.append(f'{path.relative_to(PACKAGE)} imports {library}.{".".join(rest)}')
    assert wrong == []


@pytest.mark.parametrize(
    ('code', 'blocked'),
    [
        ('from swin_dense.cli.main import main; main(["--help"])', 'torch numpy mmengine'),
        (
            'import torch, swin_dense; swin_dense.SwinClassifier()(torch.zeros(1, 3, 9, 9))',
            'mmengine mmcv mmdet mmseg triton torchvision cv2',
        ),
        ('from swin_dense import evaluate, export, load, train', 'torch numpy mmengine'),
        ('import swin_dense.backbone', 'mmdet mmseg'),
        ('import swin_dense.apis.train, swin_dense.det.task', 'mmseg'),
    ],
)
def test_runs_without(code, blocked):
    prelude = f'import sys; sys.modules.update(dict.fromkeys({blocked.split()})); '
    subprocess.run([sys.executable, '-c', prelude + code], check=True, stdout=subprocess.DEVNULL)


def test_the_backbone_and_doctor_keep_to_the_syntax_of_compiled_mmcvs_python():
    code = (
        'import sys, swin_dense.backbone; from swin_dense.cli.main import main; main(["doctor"]); '
        'print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("swin_dense.")), sep="|")'
    )
    files = subprocess.check_output([sys.executable, '-c', code], text=True).splitlines()[-1].split('|')
    assert str(PACKAGE / 'backbone.py') in files
    for file in files:
        ast.parse(Path(file).read_text(), file, feature_version=(3, 10))
