import argparse

HELP = "Say what was built, what will run here, and how to mend a mismatch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet_ext.diagnosis import diagnose

    lines, well = diagnose()
    print("\n".join(lines))
    return 0 if well else 1
