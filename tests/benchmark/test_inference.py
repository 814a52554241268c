"""The contenders of the inference suites, in this process."""

import pytest

from swin_dense.benchmark import inference
from swin_dense.benchmark.timing import Settings
from swin_dense.cli.main import main


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    def once_each(title, contenders, rounds, agreement=None):
        works = {name: make() for name, make in contenders.items()}
        found = {name: [work.digest(work.run(work.prepare(0)))] for name, work in works.items()}
        first = next(iter(found.values()))
        agreed = {name: agreement and agreement(first, digests) for name, digests in found.items()}
        return {'contenders': {name: {'seconds': [1], 'agreement': text} for name, text in agreed.items()}}

    monkeypatch.setattr(inference, 'time_in_turn', once_each)
    folders = tiny['det']['data'], tiny['seg']['data']
    return lambda task, *also: Settings(
        tmp_path, 'cpu', 'fp32', 1, None, None, [str(tiny[task]['config'])], *folders, 7, also
    )


@pytest.mark.slow
def test_stock_on_the_runtimes_labels_as_we_do(settings):
    (result,) = inference.inference(settings('seg', 'stock-openvino', 'stock-onnxruntime'))
    shares = [float(entry['agreement'].partition('%')[0]) for entry in result['contenders'].values()]
    assert len(shares) == 4 and min(shares) > 99.9


def test_predict_writes_every_overlay(settings, tmp_path):
    list(inference.predict(settings('det')))
    assert len(list((tmp_path / 'predictions').rglob('*.jpg'))) == 7


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('inference --onnx --precision bf16', 'ours-onnxruntime goes with --precision fp32'),
        ('inference --also ours-int8 --batch 2', 'one image at a time'),
        ('training --also stock-compile', 'the suite inference'),
    ],
)
def test_contenders_that_cannot_take_part_are_refused(capsys, arguments, message):
    assert main(['benchmark', *arguments.split()]) == 1
    assert message in capsys.readouterr().err
