import shutil

import pytest
import torch

from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export import export
from swin_dense.apis.train import train
from swin_dense.cli.main import main
from swin_dense.errors import UserError
from swin_dense.files import MANIFEST


@pytest.mark.parametrize('name', ['config.py', 'log.txt', 'metrics.json', 'report.html', 'history.json', 'split.json'])
def test_training_stops_before_it_touches_the_users_file(tiny, tmp_path, name):
    (tmp_path / name).write_text('mine')
    with pytest.raises(UserError, match=f'{name} is not from swin_dense'):
        train(work_dir=tmp_path, iters=1, device='cpu', **tiny['seg'])
    assert [path.read_text() for path in tmp_path.iterdir()] == ['mine']


@pytest.mark.parametrize(
    ('manifest', 'edit'), [(True, '\n'), (False, ''), (False, '# notes\n'), (False, 'patience = 7\n')]
)
def test_resuming_a_moved_run_keeps_an_edited_config(tiny, trained, tmp_path, manifest, edit):
    run = shutil.copytree(trained['seg'], tmp_path / 'run')
    if not manifest:
        (run / MANIFEST).unlink()
    (run / 'config.py').write_text(text := (run / 'config.py').read_text() + edit)
    train(work_dir=run, resume=True, iters=5, device='cpu', **tiny['seg'])
    assert ((run / 'config.py').read_text() == text) == (run / 'config.resumed.py').exists() == bool(edit)


def test_resuming_keeps_a_best_checkpoint_from_elsewhere(tiny, trained, tmp_path):
    run = shutil.copytree(trained['seg'], tmp_path / 'run')
    torch.save({'weight': torch.ones(1)}, run / 'best.pth')
    with pytest.raises(UserError, match=r'best\.pth is not from'):
        train(work_dir=run, resume=True, iters=5, device='cpu', **tiny['seg'])


def test_testing_replaces_its_own_files_only(trained, tmp_path):
    def test():
        run = trained['seg']
        evaluate(run / 'config.py', run / 'best.pth', tmp_path, show_dir=tmp_path / 'shown', device='cpu')

    test()
    for manifest in list(tmp_path.rglob(MANIFEST)):
        manifest.unlink()
    test()
    for path in (next(tmp_path.glob('shown/*.jpg')), tmp_path / 'metrics.json'):
        path.write_text('mine')
        with pytest.raises(UserError, match=path.name):
            test()
        assert path.read_text() == 'mine'


def test_single_outputs_keep_the_users_file(tiny, trained, tmp_path, capsys):
    for name in ('a.onnx', 'a.jpg', 'a.json'):
        (tmp_path / name).write_text('mine')
    with pytest.raises(UserError, match=r'a\.onnx is not from'):
        export(trained['seg'] / 'best.pth', tmp_path / 'a.onnx')
    check = ['check-data', str(tiny['seg']['data']), '--sheet']
    assert main([*check, str(tmp_path / 'a.jpg')]) == main(['benchmark', '--json', str(tmp_path / 'a.json')]) == 1
    assert capsys.readouterr().err.count('is not from swin_dense') == 2
    assert main([*check, str(tmp_path / 'b.jpg')]) == 0
    (tmp_path / MANIFEST).unlink()
    assert main([*check, str(tmp_path / 'b.jpg')]) == 0


def test_a_refusal_of_the_system_gives_no_traceback(monkeypatch, capsys):
    def refuse(_):
        raise PermissionError(13, 'Permission denied', 'some/folder')

    monkeypatch.setattr('swin_dense.cli.models.run', refuse)
    assert main(['models']) == 1
    assert 'Permission denied: some/folder' in capsys.readouterr().err
