"""Puts the kernels in place of other people's routing layers, and checks ports made by hand."""

from hcapsnet_ext.accelerate.activations import Squash
from hcapsnet_ext.accelerate.comparing import compare
from hcapsnet_ext.accelerate.entry import accelerate
from hcapsnet_ext.accelerate.report import Replacement, Report

__all__ = ["Replacement", "Report", "Squash", "accelerate", "compare"]
