import pytest

from swin_dense import UserError
from swin_dense.apis import build, recipe
from swin_dense.apis.options import TrainOptions
from swin_dense.apis.train import train
from swin_dense.config.auto import Hardware
from swin_dense.weights.sources import DownloadError


@pytest.mark.parametrize(('task', 'model'), [('det', 'cascade_swin_t_coco'), ('seg', 'upernet_swin_t_ade20k')])
@pytest.mark.parametrize('reachable', [True, False])
def test_a_gpu_starts_from_the_zoo_or_says_why_not(tiny, monkeypatch, task, model, reachable):
    def resolve(name):
        if not reachable:
            raise DownloadError('The server is away.')

    monkeypatch.setattr(recipe, 'resolve', resolve)
    options, _, reasons = recipe.choose(TrainOptions(data=tiny[task]['data']), Hardware(2**34, 4), None, None)
    config = recipe.chosen_config(options, 'run', {})
    assert (config.get('load_from'), config.model.backbone.pretrained) == (model if reachable else None, 'imagenet')
    assert (model if reachable else "ImageNet's backbone, since") in reasons[-1]
    assert reachable or 'The server is away.' in reasons[-1]


def test_no_reason_is_given_for_what_the_user_chose(tiny):
    def choices(**options):
        reasons = recipe.choose(TrainOptions(data=tiny['det']['data'], **options), Hardware(), None, None)[2]
        return {reason.partition(':')[0] for reason in reasons}

    assert choices() - choices(minutes=1, batch_size=3) == {'Length', 'Batch'}


def test_the_model_to_start_from_is_read_once(tiny, trained, tmp_path, monkeypatch):
    sources, read = [], build.read_checkpoint
    monkeypatch.setattr(build, 'read_checkpoint', lambda source: sources.append(source) or read(source))
    start, model = str(trained['seg'] / 'best.pth'), read(trained['seg'] / 'best.pth').meta['config']['model']
    train(work_dir=tmp_path, data=tiny['seg']['data'], load_from=start, iters=1, cfg_options={'model': model})
    assert sources == [start]


def test_a_count_of_classes_that_is_not_the_datas_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r'model.decode_head.num_classes=77 .* classes of its data'):
        train(work_dir=tmp_path, iters=1, cfg_options={'model.decode_head.num_classes': 77}, **tiny['seg'])
