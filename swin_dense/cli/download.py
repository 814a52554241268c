"""Download COCO 2017 or ADE20K to where the paper's configs look for it."""

import argparse
from pathlib import Path

from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('dataset', choices=['coco', 'ade20k'])
    parser.add_argument('--root', type=Path, default=Path('data'), help='the folder for all data sets (data)')
    parser.add_argument('--mirror', metavar='URL', help='fetch the zip files, by their usual names, from this address')
    parser.add_argument('--val-only', action='store_true', help='COCO: leave out the training images')
    parser.add_argument('--stuff', action='store_true', help='COCO: add the stuff maps that HTC++ trains on')
    parser.add_argument('--test-dev', action='store_true', help='COCO: add the test images and their list')


def run(args: argparse.Namespace) -> None:
    if args.dataset == 'coco':
        wanted = {'annotations': True, 'val': True, 'train': not args.val_only, 'stuff': args.stuff}
        wanted |= {'test_list': args.test_dev, 'test': args.test_dev}
        names, folder = [f'coco_{name}' for name in wanted if wanted[name]], args.root / 'coco'
    elif args.val_only or args.stuff or args.test_dev:
        raise UserError('--val-only, --stuff and --test-dev are for coco. ADE20K comes as one archive.')
    else:
        names, folder = ['ade20k'], args.root / 'ade' / 'ADEChallengeData2016'

    from swin_dense.data.archives import ARCHIVES, fetch

    for name in names:
        archive = ARCHIVES[name]
        fetched = fetch(archive, args.root, args.mirror)
        print(f'{args.root / archive.folder / archive.product}: {"unpacked" if fetched else "already there"}')
    print(f'The data is in {folder}. Its publishers set the terms of its use.')
