"""Print the versions, the device and the back ends in use, and check that they compute correctly."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--device', metavar='D', help='cpu, cuda or cuda:N (default: a GPU if there is one)')


def run(args: argparse.Namespace) -> int:
    from swin_dense.apis.doctor import examine

    return 0 if examine(args.device) else 1
