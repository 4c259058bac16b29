"""Time routing beside the plain PyTorch forms: `python benchmarks/routing.py --help`."""

import sys

from routing_benchmark.command import main

if __name__ == "__main__":
    sys.exit(main())
