"""Make sure that the processes of a run, which each read the data themselves, train the same thing."""

import numpy as np

from hcapsnet.data import Dataset
from hcapsnet.errors import UsageError
from hcapsnet.runs.config import RunConfig
from hcapsnet.training.processes import Processes


def main_config(config: RunConfig, dataset: Dataset, processes: Processes) -> RunConfig:
    """The main process's configuration. The others' may differ from it only in where the data lies."""
    if processes.count == 1:
        return config
    splits = [split for split in (dataset.train, dataset.val, dataset.test) if split]
    labels = np.concatenate([split.labels.numpy() for split in splits])
    everyone = processes.gather((config, labels, np.concatenate([split.digests for split in splits])))
    main, main_labels, main_digests = everyone[0]
    for rank, (config, labels, digests) in enumerate(everyone):
        # An image is the same if its file or its pixels are: two machines may decode a JPEG differently.
        if not np.array_equal(labels, main_labels) or not (digests == main_digests).any(axis=1).all():
            raise UsageError(
                f"process {rank} has other images or labels in {config.data.source} than process 0 has in "
                f"{main.data.source}; give every machine the same data and the same flags"
            )
        ours, theirs = main.to_dict(), config.to_dict()
        if differing := [key for key in ours if key != "data" and ours[key] != theirs[key]]:
            raise UsageError(
                f"process {rank} has another {differing[0]} than process 0; give every machine the same flags"
            )
    return main
