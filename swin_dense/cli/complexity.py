"""Count parameters and multiply-adds, and compare them with the paper's."""

from argparse import ArgumentParser, Namespace

from swin_dense.errors import UserError

_ROW = '{:<{width}}  {:>10}  {:>9}  {:>13}  {:>9}'


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('configs', nargs='*', metavar='CONFIG', help='default: every model with published figures')
    parser.add_argument(
        '--size', type=int, nargs=2, metavar=('HEIGHT', 'WIDTH'), help="the input's size (default: the paper's)"
    )


def run(args: Namespace) -> None:
    if args.size and min(args.size) < 1:
        raise UserError('--size takes a height and a width of at least 1 pixel.')
    from swin_dense.apis.complexity import PUBLISHED, measure
    from swin_dense.config.read import read_config

    configs = {name: read_config(name) for name in args.configs or PUBLISHED}
    width = max(map(len, configs))
    print(_ROW.format('Config', 'Parameters', 'Published', 'Multiply-adds', 'Published', width=width))
    for name, config in configs.items():
        ours, theirs = measure(config, args.size), PUBLISHED.get(name)
        parameters = f'{ours.parameters:.1f}M', f'{theirs.parameters}M' if theirs else '-'
        work = f'{ours.multiply_adds:.0f}G', f'{theirs.multiply_adds}G' if theirs and not args.size else '-'
        print(_ROW.format(name, *parameters, *work, width=width), flush=True)
