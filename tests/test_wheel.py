"""The package as users get it: an sdist, built into a wheel, installed and run away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole_and_trains_a_config_by_name(tiny, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    skipped = shutil.ignore_patterns('.*', '__pycache__', '*.egg-info', '*.pth', 'work_dirs')
    for name in ('swin_dense', 'configs'):
        shutil.copytree(ROOT / name, tmp_path / 'source' / name, ignore=skipped)
    for name in ('setup.cfg', 'pyproject.toml', 'README.md', 'LICENSE'):
        shutil.copy(ROOT / name, tmp_path / 'source')
    run(sys.executable, '-m', 'build', '--no-isolation', '--outdir', 'dist', 'source')
    (wheel,) = tmp_path.glob('dist/*.whl')
    expected = {path.relative_to(ROOT).as_posix() for path in ROOT.glob('swin_dense/**/*.py')}
    expected |= {f'swin_dense/{path.relative_to(ROOT).as_posix()}' for path in ROOT.glob('configs/**/*.py')}
    expected ^= {'swin_dense/compat/mmcv/_ext.py', 'mmcv/_ext.py', 'swin_dense/py.typed'}
    assert expected <= set(zipfile.ZipFile(wheel).namelist())

    # The new environment borrows the dependencies, but a path file does not pass on the editable install's hook.
    venv.create(tmp_path / 'env', symlinks=os.name == 'posix')
    python, (site,), borrowed = (
        tmp_path / 'env/bin/python',
        tmp_path.glob('env/lib/*/site-packages'),
        sysconfig.get_path('purelib'),
    )
    shutil.copytree(Path(borrowed, 'mmcv'), site / 'mmcv', ignore=shutil.ignore_patterns('_ext.py'))
    run(sys.executable, '-m', 'pip', '--python', python, 'install', '--no-deps', '--no-index', wheel)
    (site / 'borrowed.pth').write_text(f'{borrowed}\n')
    shutil.rmtree(tmp_path / 'source')
    assert str(site) in run(python, '-c', 'import swin_dense; print(swin_dense.__file__)')

    command = tmp_path / 'env/bin/swin-dense'
    assert run(command, 'doctor').count(' ok\n') == 3
    narrow = ['backbone.embed_dims=24', 'backbone.pretrained=None', 'neck.in_channels=[24,48,96,192]']
    options = ['--data', tiny['det']['data'], '--iters', '1', '--cfg-options', *(f'model.{item}' for item in narrow)]
    assert 'segm_mAP' in run(command, 'train', 'cascade_swin_t_lite', *options)
