import random

import pytest
import torch

from swin_dense.ops.windows import partition, region_mask, relative_position_index, shift_regions, unpartition


@pytest.mark.parametrize('seed', range(40))
def test_shift_and_mask_give_each_token_the_neighbours_of_the_displaced_partition(seed):
    choose = random.Random(seed)
    size = choose.randint(2, 12)
    height, width, shift = choose.randint(1, 30), choose.randint(1, 30), size // 2
    count = height * width
    windows = partition(torch.arange(count).view(1, height, width, 1), size, shift, fill=count)[..., 0]
    allowed = region_mask(shift_regions(height, width, size, shift, windows.device), torch.float32) == 0
    sees = torch.zeros(count + 1, count + 1, dtype=torch.bool)
    sees[windows[:, :, None], windows[:, None, :]] = allowed

    cells = torch.tensor([[(y - shift) // size, (x - shift) // size] for y in range(height) for x in range(width)])
    assert torch.equal(sees[:count, :count], (cells[:, None] == cells).all(-1))


@pytest.mark.parametrize(('height', 'width', 'shift'), [(1, 1, 3), (14, 21, 0), (9, 16, 3)])
def test_unpartition_inverts_partition(height, width, shift):
    grid = torch.rand(2, height, width, 3)
    assert torch.equal(unpartition(partition(grid, 7, shift), height, width, 7, shift), grid)


def test_relative_position_index_matches_timm():
    from timm.models.swin_transformer import get_relative_position_index

    assert torch.equal(relative_position_index(7), get_relative_position_index(7, 7))
