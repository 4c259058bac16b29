"""Tensors and figures as `data:` addresses, so that the page needs no other file."""

import base64
import io
import warnings

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

_LONGEST_SIDE = 128
_HEAT_OPACITY = 0.6


def _to_image(pixels: Tensor, longest_side: int = _LONGEST_SIDE) -> Image.Image:
    """[C, H, W], uint8 or from 0 to 1, scaled down if it is larger than the page shows it."""
    if pixels.is_floating_point():
        pixels = (255 * pixels).nan_to_num().round().clamp(0, 255).byte()
    image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())
    image.thumbnail((longest_side, longest_side))
    return image


def picture(pixels: Tensor, longest_side: int = _LONGEST_SIDE) -> str:
    return _png(_to_image(pixels, longest_side))


def strip(images: Tensor, longest_side: int) -> str:
    """[n, C, H, W] in one row, with a white line after each."""
    tiles = [np.asarray(_to_image(image, longest_side)) for image in images]
    gap = np.full_like(tiles[0][:, :1], 255)
    return _png(Image.fromarray(np.hstack([part for tile in tiles for part in (tile, gap)])))


def heat_over(pixels: Tensor, heat: Tensor) -> str:
    """`heat` [h, w], from its least value (dark) to its greatest (bright), over the image in grey."""
    image = _to_image(pixels).convert("L").convert("RGB")
    scaled = (heat - heat.min()) / (heat.max() - heat.min()).clamp_min(1e-12)
    colours = Image.fromarray(colormaps["inferno"](scaled.cpu().numpy(), bytes=True)).convert("RGB")
    return _png(Image.blend(image, colours.resize(image.size, Image.Resampling.NEAREST), _HEAT_OPACITY))


def _png(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return _address("image/png", content)


def svg(figure: Figure) -> str:
    """Its text stays text, so the browser's fonts draw the scripts that matplotlib's font lacks."""
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hcapsnet"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", metadata={"Date": None})
    return _address("image/svg+xml", content)


def _address(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
