import csv

import pytest

from swin_dense.report.sheet import write_sheet


def cells(tmp_path, *values):
    write_sheet(tmp_path / 'table.csv', [dict(enumerate(values))])
    assert (tmp_path / 'table.csv').read_bytes().startswith(b'\xef\xbb\xbf')
    with (tmp_path / 'table.csv').open(encoding='utf-8-sig', newline='') as file:
        return list(csv.reader(file))[1]


@pytest.mark.parametrize(
    'name',
    [
        '=1+1.jpg',
        '+a',
        '-a',
        '@SUM(1)',
        '\t=a',
        ' =a',
        "'a",
        '007',
        '1e5',
        '1-2',
        '1, 2',
        '5%',
        'TRUE',
        'MARCH1',
        '2-Sep',
    ],
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(tmp_path, name):
    assert cells(tmp_path, name)[0].replace("\t'", '\t') == f"'{name}"


def test_other_names_stay_as_they_are(tmp_path):
    names = ['007.jpg', 'val/1e5.png', '../a.jpg', '猫, "é"\nb', 'marker1', 'may', '']
    assert cells(tmp_path, *names) == names


def test_numbers_long_ids_and_names_that_are_not_unicode(tmp_path):
    assert cells(tmp_path, -1, 2 / 3, None, 10**17, 'a\udcff', 'a;=1') == [
        *('-1', '0.6667', '', f"'{10**17}", 'a\\udcff', "a;'=1")
    ]
