from argparse import Namespace

import pytest

from swin_dense.apis.complexity import PUBLISHED, measure
from swin_dense.cli import complexity
from swin_dense.config.read import read_config

# docs/reproducing.md explains why the paper's 3230G cannot be this model's.
EXCEPTIONS = {'upernet_swin_l_ade20k': 2482}


@pytest.mark.parametrize('name', PUBLISHED)
def test_matches_the_published_figures(name):
    ours, theirs = measure(read_config(name)), PUBLISHED[name]
    assert ours.parameters == pytest.approx(theirs.parameters, abs=0.5)
    assert ours.multiply_adds == pytest.approx(EXCEPTIONS.get(name, theirs.multiply_adds), rel=0.03)


def test_command_leaves_out_published_work_at_another_size(capsys):
    complexity.run(Namespace(configs=['cascade_swin_t_coco'], size=[64, 64]))
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row[1:3] == ['85.6M', '86M'] and row[4] == '-'
