import pytest

from swin_dense.data.folder import Folder, Options
from swin_dense.data.locate import ImageFinder


def located(root, files, names, label='labels.json'):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(file)
    folder = Folder(root)
    paths = ImageFinder(folder).locate(label, names)
    assert folder.findings.has_errors() == (None in paths)
    return [path and path.relative_to(root).as_posix() for path in paths]


@pytest.mark.parametrize(
    ('files', 'names', 'expected'),
    [
        ('cam1/1.jpg cam2/0.jpg', 'cam1/0.jpg cam1/1.jpg', '- cam1/1.jpg'),
        ('cam1/1.jpg spare/owl.jpg', 'cam1/owl.jpg', '-'),
        ('cam2/owl.jpg', '/mnt/cam1/owl.jpg', '-'),
        ('night/0.jpg', 'day/0.jpg', '-'),
        ('a/img/1.jpg b/img/0.jpg', 'a/img/0.jpg a/img/1.jpg', '- a/img/1.jpg'),
        ('images/1.jpg images/small/0.jpg images/small/1.jpg', '0.jpg 1.jpg', '- images/1.jpg'),
        ('images/1.png masks/0.png', '0.png 1.png', '- images/1.png'),
        ('images/owl.jpg', 'day/owl.jpg night/owl.jpg', 'images/owl.jpg -'),
        ('a/0.jpg b/0.jpg', '0.jpg', '-'),
        ('images/owl.png', 'owl.jpg', '-'),
        ('images/0a1b2c3d-owl.jpg', '9f8e7d6c-owl.jpg', '-'),
        ('images/owl.jpg', '20240501-owl.jpg', '-'),
        ('images/owl.jpg', '0a1b2c3d-owl.jpg 9f8e7d6c-owl.jpg', 'images/owl.jpg -'),
    ],
)
def test_another_picture_never_stands_in(tmp_path, files, names, expected):
    assert [path or '-' for path in located(tmp_path, files.split(), names.split())] == expected.split()


@pytest.mark.parametrize(
    ('files', 'names'),
    [
        ('cats/0.jpg', 'C:\\Users\\me\\Desktop\\0.JPG'),
        ('images/0.jpg', 'batch/0.jpg'),
        ('cats/0.jpg', 'JPEGImages/0.jpg'),
        ('x/cam1/0.jpg x/cam2/0.jpg', '/old/cam1/0.jpg /old/cam2/0.jpg'),
        ('a/0.jpg b/1.jpg', '0.jpg 1.jpg'),
        ('cafe\u0301.jpg', 'caf\xe9.jpg'),
        ('owl(1).jpg', '0a1b2c3d-owl1.jpg'),
        ('0a1b2c3d-owl.jpg', 'owl.jpg'),
    ],
)
def test_a_moved_picture_is_found(tmp_path, files, names):
    assert located(tmp_path, files.split(), names.split()) == files.split()


def test_a_stated_path_that_exists_wins_over_a_namesake(tmp_path):
    located(tmp_path, ['elsewhere/owl.jpg', 'data/owl.jpg'], [])
    finder = ImageFinder(Folder(tmp_path / 'data'))
    assert finder.locate('labels.json', ['../elsewhere/owl.jpg']) == [tmp_path / 'elsewhere/owl.jpg']


def test_many_folders_with_the_same_names(tmp_path):
    files = [f'clip{number}/images/0.jpg' for number in range(40)]
    assert located(tmp_path, files, ['0.jpg'], 'clip3/labels.json') == ['clip3/images/0.jpg']


@pytest.mark.parametrize(
    ('word', 'yes', 'no'),
    [
        (
            'test',
            'instances_test2017.json myTest.json testing/a testannot',
            'train_latest.json contest/a test_set/train',
        ),
        ('val', 'valid/a Validation.json', 'interval.json trainval.txt'),
        ('fold1', 'fold1/a.json fold1_b.json', 'fold10/a.json scaffold1.json'),
        ('b/x.json', 'a/b/x.json', 'ab/x.json'),
    ],
)
def test_a_chosen_split_matches_as_a_word(tmp_path, word, yes, no):
    folder = Folder(tmp_path, Options(val_split=word))
    assert [path for path in f'{yes} {no}'.split() if folder.split_of(path) == 'val'] == yes.split()
