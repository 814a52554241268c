import base64
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from swin_dense.report.content import CAUSES, Advice, Analysis, Confusion, Example, Report
from swin_dense.report.html import write_report


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture
def render(tmp_path):
    def render(report):
        write_report(tmp_path / 'report.html', report)
        return Page((tmp_path / 'report.html').read_text(encoding='utf-8'))

    return render


def full_report(name, classes):
    names = [f'{name}{index}' for index in range(classes)]
    picture = np.zeros((20, 30, 3), np.uint8)
    curves, lost = {'F1': np.ones((classes + 1, 101))}, dict.fromkeys(CAUSES, 0.1)
    return Report(
        name,
        settings={name: name},
        metrics={name: 0.5},
        training=[{'step': 1, f'loss{name}': 1.0}],
        evaluations=[{'step': 1, name: 0.5}],
        per_class={each: {name: 0.5} for each in names},
        precision_recall={name: np.linspace(1, 0, 101) for name in names},
        confusion=Confusion(names, np.ones((classes + 1,) * 2), has_background=True),
        worst=[Example(name, picture, picture)],
        advice=[Advice(name, [name], [name])],
        analysis=Analysis(names, 0.5, np.linspace(0, 1, 101), curves, lost, dict.fromkeys(names, lost), []),
        suspects=[Example(name, picture, picture)],
    )


@pytest.mark.parametrize('classes', [2, 13])
def test_names_stay_text_and_the_page_stands_alone(render, classes):
    name = '"\'></title><script>猫</script>&amp;$\\frac$'
    page, plain = render(full_report(name, classes)), render(full_report('plain', classes))
    assert [(tag, list(attrs)) for tag, attrs in page.tags] == [(tag, list(attrs)) for tag, attrs in plain.tags]
    assert ''.join(page.text).count(name) == ''.join(plain.text).count('plain')
    links = [attrs[key] for _, attrs in page.tags for key in ('src', 'href') if key in attrs]
    assert all(link.startswith(('#', 'data:')) for link in links)
    assert len(page.all('h2')) == 10


def test_empty_parts_are_left_out(render):
    report = Report('\udcff', precision_recall={'a': [-1] * 101}, confusion=Confusion(['a'], np.zeros((1, 1))))
    assert render(report).all('h2') == []


def test_missing_scores_are_not_shown_as_zero(render):
    text = render(Report('t', metrics={'bbox_mAP': 0.0, 'a': None}, per_class={'x': {'AP': np.nan, 'n': 1200}})).text
    assert (text.count('n/a'), text.count('0.0'), text.count('1,200')) == (2, 1, 1)


def test_ap_is_shown_from_0_to_100_and_a_poor_iou_stays_poor(render):
    metrics = {'bbox_mAP': 0.537, 'segm_AR@100': 0.25, 'pascal_voc/AP50': 1.0, 'mIoU': 0.4, 'MAE': 0.125}
    classes, curves = {'x': {'bbox_AP50': 0.004}}, {'x': [0.5] * 101}
    page = render(Report('t', {}, metrics, (), [{'step': 1, 'bbox_mAP': 0.537}], classes, curves))
    numbers = [text for text in page.text if re.fullmatch(r'(x \()?[\d.]+\)?', text)]
    assert numbers == ['53.7', '0.4', '25.0', '100.0', '0.125', '0.4', 'x (50.0)']
    assert '>50</text>' in base64.b64decode(page.all('img')[0]['src'].partition(',')[2]).decode()


def test_a_long_falling_loss_with_gaps_is_drawn_falling(render):
    history = [{'step': step, 'loss': np.inf if step == 7 else 1 / step} for step in range(1, 20_000)]
    (chart,) = render(Report('t', training=history)).all('img')
    line = re.search(r'id="series0">\s*<path d="([^"]*)', base64.b64decode(chart['src'].partition(',')[2]).decode())[1]
    points = np.array(re.findall(r'[\d.]+', line), float).reshape(-1, 2)
    assert 2 < len(points) <= 300
    assert (np.diff(points, axis=0) >= 0).all()
    assert points[0, 1] < points[-1, 1]


def test_confusion_rows_are_true_classes(render):
    page = render(Report('t', confusion=Confusion(['a', 'unseen', 'b'], np.array([[1, 0, 3], [0, 0, 0], [0, 0, 5]]))))
    assert 'a predicted as b: 75.0%, 3 pixels' in [cell.get('title') for cell in page.all('td')]
    assert 'a → b' in page.text
    assert 'unseen' not in page.text


def test_a_detectors_background_stays_apart_from_a_class_of_that_name(render):
    confusion = Confusion(['background'], np.array([[1000, 1], [2, 0]]), has_background=True)
    assert [cell.get('title') for cell in render(Report('t', confusion=confusion)).all('td')][1:3] == [
        'background predicted as (background): 0.1%, 1 objects',
        '(background) predicted as background: 100.0%, 2 objects',
    ]


def test_the_weakest_classes_come_first_and_only_they_are_drawn(render):
    scores = {f'c{number}': {'objects': number, 'bbox_AP': 1 / number} for number in range(1, 100)}
    curves = {name: [row['bbox_AP']] * 101 for name, row in scores.items()}
    page = render(Report('t', per_class={'absent': {'objects': 0, 'bbox_AP': None}} | scores, precision_recall=curves))
    assert [text for text in page.text if text in ('absent', 'c1', 'c99')] == ['c99', 'c1', 'absent']
    assert len(page.all('img')) == 36 and 'c99 (1.0)' in page.text
