"""The one training loop that every model uses."""

from hcapsnet.training.config import TrainConfig
from hcapsnet.training.run import train

__all__ = ["TrainConfig", "train"]
