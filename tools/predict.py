#!/usr/bin/env python3
"""The same as `swin-dense predict`."""

import sys

from swin_dense.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['predict', *sys.argv[1:]]))
