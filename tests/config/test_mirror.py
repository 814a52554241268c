import pytest

from swin_dense.config.auto import Hardware, choose_recipe
from swin_dense.config.mirror import mirrored_classes, warn_if_mirroring
from swin_dense.config.read import read_config
from swin_dense.config.recipe import recipe_config
from swin_dense.data.discover import read_folder
from swin_dense.errors import logger


@pytest.mark.parametrize(
    'names',
    [
        ['Turn Right', 'stop', 'Turn Left'],
        ['leftArm', 'rightArm'],
        ['kidney_L', 'kidney_R'],
        ['l_brow', 'nose', 'r_brow'],
        ['spiral CW', 'spiral CCW'],
        ['clockwise', 'counter-clockwise'],
        list('abcd'),
        ['p', 'q'],
    ],
)
def test_mirror_images_are_known_by_their_names(names):
    assert mirrored_classes(names)


@pytest.mark.parametrize(
    'names', [['left luggage', 'bag'], ['load', 'road'], ['cleft', 'bright'], list('ABCD'), ['cat', 'Cat'], ['0', '1']]
)
def test_other_names_are_no_pair(names):
    assert not mirrored_classes(names)


@pytest.mark.parametrize('task', ['det', 'seg'])
@pytest.mark.parametrize(('names', 'flips'), [(['hand', 'foot'], True), (['left hand', 'right hand'], False)])
def test_they_are_not_flipped_and_a_config_that_would_is_warned_of(tiny, monkeypatch, task, names, flips):
    spec, warnings = read_folder(tiny[task]['data']), []
    spec.classes[:2] = names
    config = recipe_config(choose_recipe(spec, Hardware())[0])
    assert ('RandomFlip' in [step.type for step in config.train_dataloader.dataset.pipeline]) == flips
    monkeypatch.setattr(logger, 'warning', warnings.append)
    warn_if_mirroring(config, spec.classes)
    assert not warnings
    warn_if_mirroring(read_config(tiny[task]['config']), spec.classes)
    assert len(warnings) == (not flips)
