"""Train a model. The same as `hcapsnet train`."""

import sys

from hcapsnet.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
