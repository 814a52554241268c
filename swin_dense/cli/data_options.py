"""The flags that say how to read a data folder, shared by check-data, train and test."""

import argparse
from typing import Any

_FLAGS: dict[str, dict[str, Any]] = {
    'task': dict(
        choices=['boxes', 'instances', 'semantic'], help='which labels to use, if the folder has several kinds'
    ),
    'train_split': dict(metavar='NAME', help='train on the labels with the word NAME in their path'),
    'val_split': dict(metavar='NAME', help='score on the labels with NAME in their path, such as "test", or on "all"'),
    'mask_zero': dict(choices=['class', 'ignore'], help='whether 0 (black) in a mask is a class or unlabelled'),
    'mask_255': dict(choices=['class', 'ignore'], help='whether 255 (white) in a mask is a class or unlabelled'),
}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group('reading the data', 'Needed only where the folder leaves something open.')
    for name, settings in _FLAGS.items():
        group.add_argument('--' + name.replace('_', '-'), **settings)


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, as keywords of `read_folder`."""
    return {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}
