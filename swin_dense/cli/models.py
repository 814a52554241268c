"""List the published checkpoints that can be given by name."""

from argparse import ArgumentParser, Namespace

from swin_dense.weights.sources import cache_path
from swin_dense.weights.zoo import MODELS, Entry

SCORES_NOTE = (
    "Scores are the publishers': box / mask AP on COCO val, or single-scale / multi-scale mIoU on ADE20K val.\n"
    'These files have not yet been scored with this code.'
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('--markdown', action='store_true', help='print the table of checkpoints/README.md, with URLs')


def run(args: Namespace) -> None:
    print(markdown_table() if args.markdown else plain_table())


def plain_table() -> str:
    """Aligned columns, which also say what is in the cache."""
    rows = [('Name', 'Config', 'Scores', 'Publisher', 'Downloaded')]
    for model in MODELS.values():
        cached = 'yes' if cache_path(model.url).is_file() else 'no'
        rows.append((model.name, model.config, _scores(model), model.publisher, cached))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ['  '.join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return '\n'.join([*lines, '', SCORES_NOTE])


def markdown_table() -> str:
    rows = [
        f'| `{model.name}` | `{model.config}` | {_scores(model)} | [{model.publisher}]({model.url}) |'
        for model in MODELS.values()
    ]
    return '\n'.join(['| Name | Config | Scores | File |', '|---|---|---|---|', *rows, '', SCORES_NOTE])


def _scores(model: Entry) -> str:
    return ' / '.join(map(str, model.scores))
