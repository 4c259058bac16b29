"""Hierarchical image classification with H-CapsNet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hcapsnet.hierarchy import Hierarchy
    from hcapsnet.metrics import hierarchical_metrics
    from hcapsnet.models.hcapsnet import HCapsNet
    from hcapsnet.runs.classifier import load
    from hcapsnet_ext import __version__ as __version__

__all__ = ["HCapsNet", "Hierarchy", "hierarchical_metrics", "load"]

# Imported on first use, so that `hcapsnet --help` does not wait for torch.
_MODULES = {
    "HCapsNet": "hcapsnet.models.hcapsnet",
    "Hierarchy": "hcapsnet.hierarchy",
    "hierarchical_metrics": "hcapsnet.metrics",
    "load": "hcapsnet.runs.classifier",
    "__version__": "hcapsnet_ext",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
