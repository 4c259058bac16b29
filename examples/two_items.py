"""Train on single Fashion-MNIST items, and test on two in one image.

    python examples/two_items.py

Four heads on the same convolutions are compared. Each uses the same weights at every position, so it takes
images of any size. An image with two items is right if their classes are the two highest scores.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hcapsnet.data import DataOptions, Split, load_dataset
from hcapsnet_ext import MarginLoss, PrimaryCapsules, RoutingCapsules

CLASSES, FEATURES, BATCH_SIZE, PEAK_RATE = 10, 64, 128, 3e-3
OFFSET = 8  # pixels between two overlapping items, down and across


class Lengths(nn.Module):
    def forward(self, capsules: Tensor) -> Tensor:
        return capsules.norm(dim=-1)


def capsule_head(iterations: int) -> tuple[nn.Module, nn.Module]:
    routing = RoutingCapsules(None, FEATURES, CLASSES, 16, iterations, share_weights="inputs")
    return nn.Sequential(PrimaryCapsules(FEATURES), routing, Lengths()), MarginLoss()


def plain_head(*layers: nn.Module) -> tuple[nn.Module, nn.Module]:
    return nn.Sequential(*layers, nn.Flatten()), nn.BCEWithLogitsLoss()


# Each gives a head and its loss.
HEADS: dict[str, Callable[[], tuple[nn.Module, nn.Module]]] = {
    "max pool, then linear": lambda: plain_head(nn.AdaptiveMaxPool2d(1), nn.Conv2d(FEATURES, CLASSES, 1)),
    "linear, then max pool": lambda: plain_head(nn.Conv2d(FEATURES, CLASSES, 1), nn.AdaptiveMaxPool2d(1)),
    "capsules, one iteration": lambda: capsule_head(1),
    "capsules, three iterations": lambda: capsule_head(3),
}


def trained(head_name: str, train: Split, seed: int) -> nn.Module:
    """One epoch. With the same seed, every head gets the same convolutions and batches."""
    torch.manual_seed(seed)
    batches = torch.randperm(len(train)).split(BATCH_SIZE)
    model = nn.Sequential()
    for inputs, outputs, pools in ((1, 16, True), (16, 32, True), (32, 64, False), (64, FEATURES, False)):
        model.extend([nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)])
        model.extend([nn.MaxPool2d(2), nn.ReLU()] if pools else [nn.ReLU()])
    head, loss = HEADS[head_name]()
    model.append(head).to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, len(batches))
    for images, labels in train.batches(batches):
        optimiser.zero_grad()
        loss(model(images / 255), F.one_hot(labels[:, -1], CLASSES).float()).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def scenes(test: Split) -> dict[str, tuple[Tensor, Tensor]]:
    """Images, and the classes [images, items] in them. Neighbours of the same class make no pair."""
    images, labels = next(iter(test.batches([torch.arange(len(test))])))
    images, classes = images / 255, labels[:, -1]
    differ = classes != classes.roll(1)
    first, second = images[differ], images.roll(1, 0)[differ]
    pairs = torch.stack([classes, classes.roll(1)], 1)[differ]
    overlapping = torch.maximum(F.pad(first, (0, OFFSET) * 2), F.pad(second, (OFFSET, 0) * 2))
    return {
        "one item": (images, classes[:, None]),
        "side by side": (torch.cat([first, second], -1), pairs),
        "overlapping": (overlapping, pairs),
    }


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, classes: Tensor) -> float:
    answers = torch.cat([model(batch) for batch in images.split(BATCH_SIZE)]).topk(classes.shape[1]).indices
    return 100 * (answers.sort().values == classes.sort().values).all(1).float().mean().item()


def main(argv: list[str] | None = None) -> dict[str, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="train each head this many times")
    parser.add_argument("--train-limit", type=int, help="train on at most this many images")
    parser.add_argument("--test-limit", type=int, help="score at most this many test images")
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's IDX files")
    args = parser.parse_args(argv)

    options = DataOptions(data_dir=args.data_dir, train_limit=args.train_limit, test_limit=args.test_limit)
    data = load_dataset("fashion-mnist", options)
    tests, results = scenes(data.test), {}
    print(f"{'accuracy in %':28}" + "".join(f"{name:>16}" for name in tests))
    for name in HEADS:
        models = [trained(name, data.train, seed) for seed in range(args.seeds)]
        results[name] = torch.tensor(
            [[accuracy(model, *test) for model in models] for test in tests.values()]
        )
        cells = [
            f"{row.mean():.1f}" + (f" ± {row.std():.1f}" if args.seeds > 1 else "") for row in results[name]
        ]
        print(f"{name:28}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
    return results


if __name__ == "__main__":
    main()
