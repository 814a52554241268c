#!/usr/bin/env python3
"""The same as `swin-dense train`."""

import sys

from swin_dense.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
