"""The data and the backbones that the runs in tests/app/runs/stored were made with. Never change them."""

import numpy as np
from PIL import Image
from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer

CLASSES = ("top/left", "top/right", "bottom/left", "bottom/right")
SIZES = ((24, 16), (16, 28), (20, 20))


def write_photos(folder):
    """Colour pictures of three shapes with one bright corner. The last two of each class repeat others."""
    rng = np.random.default_rng(0)
    for corner, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        pictures = []
        for number in range(12):
            height, width = SIZES[number % 3]
            pixels = rng.integers(0, 80, (height, width, 3), dtype=np.uint8)
            top, left = corner // 2 * height // 2, corner % 2 * width // 2
            pixels[top : top + height // 2, left : left + width // 2, corner % 3] += 160
            pictures.append(Image.fromarray(pixels))
        for number, picture in enumerate(pictures + pictures[:2]):
            picture.save(folder / name / f"{number}.png")
    return folder


def examples(folder):
    return [folder / name / f"{number}.png" for number, name in enumerate(CLASSES)]


def _build(kind, name, options, **sizes):
    options = {key: value for key, value in options.items() if key != "pretrained"}
    if kind is VisionTransformer:
        options["feature_cfg"] = {"out_indices": options.pop("out_indices", 1), "feature_cls": "getter"}
    return build_model_with_cfg(kind, name, False, **sizes, **options)


@register_model
def stored_resnet(**options):
    sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 16), "stem_width": 4, "stem_type": "deep"}
    return _build(ResNet, "stored_resnet", options, block=BasicBlock, **sizes)


@register_model
def stored_vit(**options):
    return _build(VisionTransformer, "stored_vit", options, patch_size=8, embed_dim=16, depth=2, num_heads=2)
