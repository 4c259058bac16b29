"""The records that describe one call of EM routing, as the kernels take it."""

from typing import NamedTuple

from torch import Tensor

from hcapsnet_ext import reference


class Tensors(NamedTuple):
    """All are float32, or all float64. A dense layer is a map of one position."""

    u: Tensor  # [B, H, W, T, D]
    a: Tensor  # [B, H, W, T]
    weight: Tensor  # a matrix for each output and each input of a window, or each type for the whole map
    beta_u: Tensor
    beta_a: Tensor


class Options(NamedTuple):
    iterations: int
    matrix_pose: bool
    variant: str
    inverse_temperature: float
    variance_floor: float


class Windows(NamedTuple):
    """With a size of 0, one window covers the map, and its positions share their weights."""

    kernel_rows: int
    kernel_columns: int
    row_stride: int
    column_stride: int
    add_coordinates: bool


class Pass(NamedTuple):
    keep_state: bool


class BackwardTensors(NamedTuple):
    u: Tensor
    a: Tensor
    weight: Tensor
    beta_u: Tensor
    beta_a: Tensor
    state: Tensor
    grad_v: Tensor
    grad_act: Tensor

    def of_forward(self) -> Tensors:
        return Tensors(*self[: len(Tensors._fields)])


class Wants(NamedTuple):
    wanted: str  # the names of the tensors whose gradients are wanted, with spaces between


class Call(NamedTuple):
    tensors: Tensors
    options: Options
    windows: Windows

    def covers_map(self) -> bool:
        return self.windows.kernel_rows == 0

    def kernel(self) -> tuple[int, int]:
        _, height, width, _ = self.tensors.a.shape
        return (
            (height, width) if self.covers_map() else (self.windows.kernel_rows, self.windows.kernel_columns)
        )

    def window_inputs(self) -> int:
        rows, columns = self.kernel()
        return rows * columns * self.tensors.a.shape[3]

    def output_shape(self) -> tuple[int, int, int, int]:
        """B, H', W' and J."""
        (batch, height, width, _), (rows, columns) = self.tensors.a.shape, self.kernel()
        return (
            batch,
            (height - rows) // self.windows.row_stride + 1,
            (width - columns) // self.windows.column_stride + 1,
            self.tensors.weight.shape[1],
        )

    def components(self) -> int:
        """Of a vote."""
        return self.tensors.u.shape[-1] if self.options.matrix_pose else self.tensors.weight.shape[2]

    def by_reference(self) -> tuple[Tensor, Tensor]:
        """What the kernels give, in plain PyTorch."""
        windows, options = self.windows, self.options._asdict()
        if not self.covers_map():
            stride = (windows.row_stride, windows.column_stride)
            return reference.conv_em_routing(
                *self.tensors, kernel_size=self.kernel(), stride=stride, **options
            )
        v, act = reference.class_em_routing(*self.tensors, add_coordinates=windows.add_coordinates, **options)
        return v[:, None, None], act[:, None, None]
