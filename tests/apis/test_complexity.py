from argparse import Namespace

import pytest

from swin_dense.apis.complexity import PUBLISHED, measure
from swin_dense.cli import complexity
from swin_dense.config.read import read_config

# docs/reproducing.md explains why the paper's 3230G cannot be this model's.
MISPRINTED = 'upernet_swin_l_ade20k'


@pytest.mark.parametrize('name', sorted(PUBLISHED.keys() - {MISPRINTED}))
def test_matches_the_published_figures(name):
    ours, theirs = measure(read_config(name)), PUBLISHED[name]
    assert ours.parameters == pytest.approx(theirs.parameters, abs=0.5)
    assert ours.multiply_adds == pytest.approx(theirs.multiply_adds, rel=0.03)


def test_swin_l_is_the_published_swin_b_plus_what_the_papers_formula_adds():
    def depends_on_the_width(width):
        total = 0
        for stage, depth in enumerate((2, 2, 18, 2)):
            tokens, channels = 160 * 640 / 4**stage, width * 2**stage
            total += depth * tokens * (12 * channels**2 + 2 * 49 * channels)  # equation 2, and the MLP
            total += tokens * (2 * channels**2 + 512 * channels if stage < 3 else 9 * 512 * channels)  # merging, head
        return total / 1e9

    expected = PUBLISHED['upernet_swin_b_ade20k'].multiply_adds + depends_on_the_width(192) - depends_on_the_width(128)
    ours = measure(read_config(MISPRINTED))
    assert ours.parameters == pytest.approx(PUBLISHED[MISPRINTED].parameters, abs=0.5)
    assert ours.multiply_adds == pytest.approx(expected, rel=0.01)


def test_command_leaves_out_published_work_at_another_size(capsys):
    complexity.run(Namespace(configs=['cascade_swin_t_coco'], size=[64, 64]))
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row[1:3] == ['85.6M', '86M'] and row[4] == '-'
