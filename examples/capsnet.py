"""Train the CapsNet of Sabour, Frosst and Hinton (2017) on Fashion-MNIST.

python examples/capsnet.py                                      # the paper's sizes; best on a GPU
python examples/capsnet.py --channels 16 --types 4 --steps 300  # a narrow one, for a CPU
"""

import argparse

import torch
from torch import Tensor, nn

from hcapsnet.data import DataOptions, Split, load_dataset
from hcapsnet_ext import MarginLoss, PrimaryCapsules, RoutingCapsules

CLASSES, PIXELS = 10, 28 * 28
RECONSTRUCTION_WEIGHT = 0.0005


class CapsNet(nn.Module):
    def __init__(self, channels: int = 256, types: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, channels, kernel_size=9),
            nn.ReLU(),
            PrimaryCapsules(8, in_channels=channels, capsule_types=types, kernel_size=9, stride=2),
            RoutingCapsules(types * 6 * 6, 8, CLASSES, 16, iterations=3),
        )
        self.decoder = nn.Sequential(
            nn.Linear(CLASSES * 16, 512),
            nn.ReLU(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, PIXELS),
            nn.Sigmoid(),
        )
        self.margin_loss = MarginLoss()

    def forward(self, images: Tensor) -> Tensor:
        """Each class's score: the length of its capsule."""
        return self.encoder(images).norm(dim=-1)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        capsules = self.encoder(images)
        true_capsule = capsules * nn.functional.one_hot(labels, CLASSES)[..., None]
        squared_error = (self.decoder(true_capsule.flatten(1)) - images.flatten(1)).square().sum(1)
        return self.margin_loss(capsules, labels) + RECONSTRUCTION_WEIGHT * squared_error.mean()


@torch.no_grad()
def accuracy(model: CapsNet, split: Split) -> float:
    correct = 0
    for images, labels in split.batches(torch.arange(len(split)).split(500)):
        correct += (model(images / 255).argmax(1) == labels[:, -1]).sum().item()
    return correct / len(split)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--channels", type=int, default=256, help="of the first convolution")
    parser.add_argument("--types", type=int, default=32, help="of primary capsules")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--test-limit", type=int, help="score at most this many test images")
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's IDX files")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    data = load_dataset("fashion-mnist", DataOptions(data_dir=args.data_dir, test_limit=args.test_limit))
    train, test = data.train.to(args.device), data.test.to(args.device)
    model = CapsNet(args.channels, args.types).to(args.device)
    optimiser = torch.optim.Adam(model.parameters())
    batches = train.batches(torch.randint(len(train), (args.steps, args.batch_size)))
    for step, (images, labels) in enumerate(batches, 1):
        # Labels have a column for each level of the hierarchy; the last holds the ten classes.
        loss = model.loss(images / 255, labels[:, -1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    score = accuracy(model, test)
    print(f"accuracy on {len(test)} test images: {score:.2%}")
    return score


if __name__ == "__main__":
    main()
