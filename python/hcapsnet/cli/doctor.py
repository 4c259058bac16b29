import argparse

from hcapsnet.data.builtin import DEBIAN_FASHION_MNIST

HELP = "Say what was built, what will run here, and how to mend a mismatch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet_ext.diagnosis import diagnose

    lines, well = diagnose()
    print("\n".join(lines))
    if DEBIAN_FASHION_MNIST.is_dir():
        print(f"Fashion-MNIST: from {DEBIAN_FASHION_MNIST}, unless --data-dir is given")
    else:
        print("Fashion-MNIST: downloaded once and then cached, unless --data-dir is given")
    return 0 if well else 1
