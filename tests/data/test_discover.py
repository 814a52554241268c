import shutil

import pytest

from swin_dense.data.discover import read_folder
from swin_dense.data.synthetic import make_semantic
from swin_dense.errors import UserError
from tests.data.helpers import assert_is_clean_set, errors, label_map, save, write, write_coco, write_masks


def names(spec):
    return {split: [sample.path.name for sample in samples] for split, samples in spec.splits.items()}


def test_a_made_split_is_the_same_everywhere(tmp_path):
    spec = read_folder(write_coco(tmp_path / 'a', file='result.json', images='images', splits=['train']))
    assert spec.made_split and 'held out' in spec.findings[0].message
    assert sorted(names(spec)['train'] + names(spec)['val']) == ['1.jpg', '2.jpg', '3.jpg', '4.jpg']
    assert len(spec.splits['val']) == 1
    moved = shutil.move(tmp_path / 'a', tmp_path / 'b')
    assert names(read_folder(moved, splits=('val',))) == {'val': names(spec)['val']}
    assert len(read_folder(moved, splits=('val',), val_split='all').splits['val']) == 4


def test_augmented_copies_stay_together(tmp_path):
    image, mask = 'images/{n}_jpg.rf.{split}.jpg', 'masks/{n}_jpg.rf.{split}.png'
    write_masks(tmp_path, lambda labels: labels.astype('uint8'), image=image, mask=mask, splits='abcd')
    held_out = names(read_folder(tmp_path))['val']
    assert len(held_out) == 4 and len({name[0] for name in held_out}) == 1


def test_a_validation_split_alone_can_be_tested_but_not_trained_on(tmp_path):
    write_coco(tmp_path, splits=['val'])
    assert_is_clean_set(read_folder(tmp_path, splits=('val',)), 'instances')
    assert 'train split has no images' in errors(tmp_path)[0]


def test_testing_does_not_parse_the_training_file(tmp_path):
    write(write_coco(tmp_path) / 'annotations/instances_train2017.json', '{')
    assert_is_clean_set(read_folder(tmp_path, splits=('val',)), 'instances')


def test_choosing_splits(tmp_path):
    write_coco(tmp_path, file='{}/_annotations.coco.json', images='{}', splits=['train_a', 'train_b', 'val', 'test'])
    with pytest.raises(UserError, match='--train-split'):
        read_folder(tmp_path)
    spec = read_folder(tmp_path, train_split='train_b', val_split='test')
    assert [samples[0].path.parent.name for samples in spec.splits.values()] == ['train_b', 'test']
    with pytest.raises(UserError, match='--val-split'):
        read_folder(tmp_path, val_split='nothing')


def test_a_folder_with_both_kinds_of_labels_needs_a_task(tmp_path):
    write_coco(tmp_path, images='images/{}')
    for split in ('train', 'val'):
        for n in range(1, 5):
            save(tmp_path / f'masks/{split}/{n}.png', label_map(n) > 0)
    with pytest.raises(UserError, match='--task'):
        read_folder(tmp_path)
    assert read_folder(tmp_path, task='semantic').task == 'semantic'
    assert_is_clean_set(read_folder(tmp_path, task='boxes'), 'boxes')
    assert_is_clean_set(read_folder(tmp_path, task='detection'), 'instances')


def test_relabelling_to_a_model(tmp_path):
    spec = read_folder(write_coco(tmp_path))
    moved = spec.with_classes(['emu', 'fox', 'cat', 'dog'])
    assert moved.category_ids == [7, 8, 1, 4]
    assert [item.label for item in moved.splits['val'][0].instances] == [2, 3, 0]
    assert_is_clean_set(spec, 'instances')
    with pytest.raises(UserError, match="does not know: 'emu'"):
        spec.with_classes(['cat', 'dog'])


def test_many_findings_of_one_kind_are_counted(tmp_path):
    absent = [{'id': n, 'file_name': f'{n}.jpg'} for n in range(100, 150)]
    found = errors(write_coco(tmp_path, lambda content, split: content['images'].extend(absent)))
    assert len(found) == 11 and '90 more missing images' in found[-1]


@pytest.mark.parametrize(
    ('folder', 'options', 'message'),
    [('gone', {}, 'not a folder'), ('', {}, 'no labels'), ('', {'zero': 1}, "'zero'"), ('', {'task': 'x'}, 'boxes or')],
)
def test_what_cannot_be_read_is_refused(tmp_path, folder, options, message):
    with pytest.raises(UserError, match=message):
        read_folder(tmp_path / folder, **options)


def test_a_stored_split_survives_a_move_and_new_images(tmp_path):
    layout = dict(image='images/{split}{n}.jpg', mask='masks/{split}{n}.png')
    write_masks(tmp_path / 'a', lambda labels: labels.astype('uint8'), splits='ab', **layout)
    held_out = read_folder(tmp_path / 'a').held_out
    moved = shutil.move(tmp_path / 'a', tmp_path / 'b')
    write_masks(moved, lambda labels: labels.astype('uint8'), splits='cdefgh', **layout)
    assert read_folder(moved).held_out != held_out
    spec = read_folder(moved, held_out=held_out)
    assert spec.held_out == held_out and len(spec.splits['train']) == 24 - len(held_out)
    assert read_folder(moved, held_out=['other/data.jpg']).held_out == read_folder(moved).held_out
    spec = read_folder(moved, splits=('val',), held_out=[*held_out, 'images/gone.jpg'])
    assert spec.held_out == held_out and spec.findings[0].file.endswith('gone.jpg')


def test_a_made_split_keeps_copies_on_one_side(tmp_path):
    root = make_semantic(tmp_path, train=10, val=1, size=(32, 32))
    for folder in root.glob('*/validation'):
        shutil.rmtree(folder)
    for path in list(root.glob('*/training/*')):
        shutil.copy(path, path.with_stem(f'{path.stem} copy'))
    spec = read_folder(root)
    train, val = ({sample.path.read_bytes() for sample in spec.splits[split]} for split in ('train', 'val'))
    assert train and val and not train & val


def test_digests_follow_labels_and_images_but_not_the_location(tmp_path):
    def digests(root):
        spec = read_folder(root)
        return [spec.label_digest(split) for split in spec.splits]

    def changed(root):
        return [old != new for old, new in zip(before, digests(root), strict=True)]

    def nudge(content, split):
        content['annotations'][0]['segmentation'][0][0] += split == 'val'

    before = digests(write_coco(tmp_path / 'a'))
    assert changed(write_coco(tmp_path / 'b')) == [False, False]
    assert changed(write_coco(tmp_path / 'b', nudge)) == [False, True]
    root = write_masks(tmp_path / 'c', lambda labels: labels.astype('uint8'))
    before = digests(root)
    save(root / 'masks/val/0.png', label_map(10)[::-1].astype('uint8'))
    assert changed(root) == [False, True]
    (root / 'images/train/0.jpg').unlink()
    assert changed(root) == [True, True]


def test_cleaning_does_not_change_a_made_split(tmp_path):
    def empty_boxes(content, split):
        content['annotations'].append({'id': 99, 'image_id': 4, 'category_id': 1, 'bbox': [5, 5, 0, size]})
        content['annotations'][-1]['bbox'][2] = size

    held_out = []
    for size in (0, 5):
        root = write_coco(tmp_path / str(size), empty_boxes, file='result.json', images='pictures', splits=['train'])
        held_out.append(read_folder(root).held_out)
    assert held_out[0] == held_out[1]


@pytest.mark.parametrize(
    ('name', 'layout', 'classes', 'sizes'),
    [('bccd', 'Pascal VOC', 3, [205, 87]), ('facade', 'COCO', 10, [306, 108]), ('dubai', 'masks', 5, [56, 16])],
)
def test_public_sets_open_as_published(shared, name, layout, classes, sizes):
    spec = read_folder(shared / 'data' / name)
    spec.raise_on_errors()
    assert (spec.layout, len(spec.classes), list(map(len, spec.splits.values()))) == (layout, classes, sizes)


def test_a_removed_image_can_be_skipped(tmp_path):
    (write_coco(tmp_path) / 'train2017/2.jpg').unlink()
    assert errors(tmp_path)
    spec = read_folder(tmp_path, skip_missing=True)
    assert names(spec)['train'] == ['1.jpg', '3.jpg', '4.jpg']
    assert [(finding.level, '2.jpg' in finding.message) for finding in spec.findings] == [('warning', True)]
