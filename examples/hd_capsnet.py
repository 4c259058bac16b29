"""Train the stacked head of HD-CapsNet (Noor and Robles-Kelly, 2024) on the three levels of Fashion-MNIST.

    python examples/hd_capsnet.py --width 8 --steps 300  # a narrow one, for a CPU

Each level routes the primary capsules together with the outputs of the level above. The loss is the sum of
the levels' margin losses; the paper also weights the levels, and penalises contradictory answers.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hcapsnet.data import DataOptions, load_dataset
from hcapsnet_ext import MarginLoss, PrimaryCapsules, RoutingCapsules

PRIMARY_DIM, LEVEL_DIMS = 8, (32, 16, 8)


def block(in_channels: int, channels: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs in (in_channels, channels):
        layers.extend([nn.Conv2d(inputs, channels, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(channels)])
    return layers.append(nn.MaxPool2d(2))


class HDCapsNet(nn.Module):
    def __init__(self, classes: Sequence[int], width: int = 64) -> None:
        super().__init__()
        features = 8 * width  # four poolings leave one position of a 28×28 image
        self.encoder = nn.Sequential(
            block(1, width),
            block(width, 2 * width),
            block(2 * width, 4 * width),
            block(4 * width, features),
            PrimaryCapsules(PRIMARY_DIM),
        )
        self.levels = nn.ModuleList()
        above, in_dim = 0, PRIMARY_DIM
        for count, out_dim in zip(classes, LEVEL_DIMS, strict=True):
            self.levels.append(
                RoutingCapsules(features // in_dim + above, in_dim, count, out_dim, iterations=2)
            )
            above, in_dim = count, out_dim

    def forward(self, images: Tensor) -> list[Tensor]:
        """The class capsules [B, classes, dim] of each level, from coarse to fine."""
        primary = inputs = self.encoder(images)
        outputs = []
        for level in self.levels:
            capsules = level(inputs)
            outputs.append(capsules)
            regrouped = primary.reshape(len(images), -1, capsules.shape[-1])
            inputs = torch.cat([regrouped, capsules], 1)
        return outputs


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=64, help="the first block's channels, a multiple of 4")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--test-limit", type=int, help="score at most this many test images")
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's IDX files")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.width < 4 or args.width % 4:
        parser.error("--width must be a positive multiple of 4")

    torch.manual_seed(0)
    data = load_dataset("fashion-mnist", DataOptions(data_dir=args.data_dir, test_limit=args.test_limit))
    train, test = data.train.to(args.device), data.test.to(args.device)
    model, margin_loss = HDCapsNet(data.hierarchy.sizes, args.width).to(args.device), MarginLoss()
    optimiser = torch.optim.Adam(model.parameters())
    batches = train.batches(torch.randint(len(train), (args.steps, args.batch_size)))
    for step, (images, labels) in enumerate(batches, 1):
        loss = torch.stack([*map(margin_loss, model(images / 255), labels.T)]).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    model.eval()
    hits = []
    with torch.no_grad():
        for images, labels in test.batches(torch.arange(len(test)).split(500)):
            answers = [capsules.norm(dim=-1).argmax(1) for capsules in model(images / 255)]
            hits.append(torch.stack(answers, 1) == labels)
    scores = torch.cat(hits).float().mean(0).tolist()
    print(f"accuracy by level on {len(test)} test images:", ", ".join(f"{score:.1%}" for score in scores))
    return scores


if __name__ == "__main__":
    main()
