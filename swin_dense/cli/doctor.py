"""Print the versions, the device and the verdicts on its kernels, and check that they compute correctly."""

import argparse

from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', nargs='?', help='also show the classes and fast paths that this config gets, and why')
    parser.add_argument('--device', metavar='D', help='cpu, cuda, cuda:N, mps or xpu (default: a GPU if there is one)')
    parser.add_argument('--again', action='store_true', help='repeat the trial of the GPU kernels')
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    if cfg_options(args) and not args.config:
        raise UserError('--cfg-options changes a config. Name one: swin-dense doctor CONFIG.')
    from swin_dense.apis.doctor import examine

    healthy = examine(args.device, args.again)
    if args.config:
        # Imported here, because an installation of the backbone alone may not be able to.
        from swin_dense.apis.choices import describe_choices
        from swin_dense.config.read import read_config
        from swin_dense.engine.devices import choose_device

        config = read_config(args.config, cfg_options(args))
        print(*describe_choices(config, choose_device(args.device)), sep='\n')
    return 0 if healthy else 1
