"""`python -m swin_dense` is `swin-dense`, in the form that `torchrun -m` needs."""

import sys

from swin_dense.cli.main import main

if __name__ == '__main__':
    sys.exit(main())
