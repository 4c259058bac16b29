"""The three ways in which training starts. Each gives a `Trainer` that is ready, and writes nothing."""

from functools import partial

import torch
from msgspec import ValidationError

from hcapsnet import limits
from hcapsnet.data import Dataset, load_dataset
from hcapsnet.data.record import ImageRecord
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Preset, Shape
from hcapsnet.runs.classifier import load
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.devices import check_backend
from hcapsnet.runs.folder import CHECKPOINT, RunFolder
from hcapsnet.runs.held_out import reload_dataset
from hcapsnet.training import config as configure
from hcapsnet.training.config import TrainConfig
from hcapsnet.training.inheriting import inherit_settings, inherit_weights
from hcapsnet.training.loop import Trainer
from hcapsnet.training.memory import check_weights
from hcapsnet.training.processes import Processes
from hcapsnet.training.same_inputs import main_config


def new_run(request: TrainConfig, processes: Processes) -> Trainer:
    """A run from fresh weights, or from those of a pretrained backbone."""
    config, dataset = processes.on_each(partial(_load_new, request, processes.device))
    trainer = Trainer(main_config(config, dataset, processes), dataset, processes)
    processes.on_each(trainer.start)
    return trainer


def warm_start(request: TrainConfig, processes: Processes) -> Trainer:
    """A new run from the settings and weights of the run `request.init_from`."""
    earlier = processes.on_each(partial(load, str(request.init_from), "cpu"))
    request = inherit_settings(request, earlier.config)
    config, dataset = processes.on_each(lambda: _load_new(request, processes.device, earlier.image_record))
    trainer = Trainer(main_config(config, dataset, processes), dataset, processes)
    inherit_weights(trainer.model, earlier.model)
    return trainer


def resumed_run(request: TrainConfig, stored: RunConfig, folder: RunFolder, processes: Processes) -> Trainer:
    """The run in `folder`, whose configuration is `stored`, at its last checkpoint."""
    config, dataset = processes.on_each(partial(_load_again, request, stored, processes.device))
    trainer = Trainer(main_config(config, dataset, processes), dataset, processes)
    if not processes.on_main(partial(folder.has, CHECKPOINT)):
        if config.init_from:
            raise UsageError(
                f"{folder.path} stopped before it had any weights; start it again with --overwrite"
            )
        processes.on_each(trainer.start)
        return trainer
    checkpoint = processes.on_main(lambda: folder.read_checkpoint()[1])
    try:
        trainer.restore(checkpoint)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValidationError) as error:
        if limits.is_out_of_memory(error):
            raise
        raise folder.damaged(CHECKPOINT, f"it does not hold the state of this run: {error}") from error
    return trainer


def _load_new(
    request: TrainConfig, device: torch.device, earlier: ImageRecord | None = None
) -> tuple[RunConfig, Dataset]:
    if (data := request.data) is None:
        raise UsageError(f"{request.out} holds no run to resume; name the data to start one")
    request = configure.with_defaults(request, device)

    def check_before_decoding(hierarchy: Hierarchy, shape: Shape, train_images: int) -> None:
        limits.check_limits({"levels": len(hierarchy.sizes), "classes": sum(hierarchy.sizes)})
        preset = configure.choose_preset(request, shape, train_images)
        check_weights(request.model_name, preset, hierarchy, shape, device)

    dataset = load_dataset(data, request.data_options, check=check_before_decoding)
    dataset = dataset.after(earlier) if earlier else dataset
    return configure.configure_new_run(request, dataset), dataset


def _load_again(request: TrainConfig, stored: RunConfig, device: torch.device) -> tuple[RunConfig, Dataset]:
    config = configure.configure_resumed_run(request, stored)
    check_backend(device, config.backend)
    preset = Preset(config.recipe, config.architecture)
    check_weights(config.model, preset, config.hierarchy, config.image_shape, device)
    if request.data is None and config.data.is_gone():
        raise UsageError(
            f"the run's data is no longer at {config.data.source}; name its new place before --resume"
        )
    return reload_dataset(config, request.data or config.data.source)
