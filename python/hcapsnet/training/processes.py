"""The processes of one run: one, or several started by torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from hcapsnet.errors import UsageError
from hcapsnet.training.stopping import Interrupted

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """Every process makes the same calls in the same order. With one process they do nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over all processes. A host tensor goes through gloo, and never waits for the GPU."""
        if self.count > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` in the main process, and give every process its result or its complaint."""
        return self.gather(self.on_each(lambda: action() if self.is_main else None))[0]  # type: ignore[return-value]

    def on_each(self, action: Callable[[], T]) -> T:
        """Run `action` in every process. Each gets its own result, or all get the first complaint."""
        if self.count == 1:
            return action()
        complaint = None
        try:
            result = action()
        except (UsageError, OSError) as error:
            complaint = f"in process {self.rank}: {error}" if self.rank else str(error)
        if complaint := next(filter(None, self.gather(complaint)), None):
            raise UsageError(complaint)
        return result

    def share_buffers(self, module: nn.Module) -> None:
        """Give every process the main one's BatchNorm statistics."""
        if self.count > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


@contextmanager
def join_processes(device: torch.device) -> Iterator[Processes]:
    count = int(os.environ.get("WORLD_SIZE", "1"))
    if device.type == "cuda":
        if count > 1:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            if device.index >= torch.cuda.device_count():
                raise UsageError(f"more processes than this machine's {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device)
    if count == 1:
        yield Processes(device)
        return
    owned = not dist.is_initialized()
    if owned:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    # Shutting the group down waits for the others, so it is left out after an error that they may not share.
    try:
        yield Processes(device, dist.get_rank(), count)
    except Interrupted:
        if owned:
            dist.destroy_process_group()
        raise
    if owned:
        dist.destroy_process_group()
