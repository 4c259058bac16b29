"""Speed up a plain-PyTorch CapsNet with one line, and time a training step before and after.

python examples/accelerate_capsnet.py                          # the sizes of Sabour, Frosst and Hinton (2017)
python examples/accelerate_capsnet.py --channels 16 --types 4  # a narrow one
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn

from hcapsnet_ext import accelerate


def squash(s: Tensor) -> Tensor:
    square = s.square().sum(-1, keepdim=True)
    return square / (1 + square) * s / (square + 1e-8).sqrt()


class DigitCapsules(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(inputs, 10, 16, 8))

    def forward(self, u: Tensor) -> Tensor:
        votes = torch.einsum("ijed,bid->bije", self.weight, u)
        logits = votes.new_zeros(votes.shape[:3])
        for step in range(3):
            v = squash((logits.softmax(2)[..., None] * votes).sum(1))
            if step < 2:
                logits = logits + (votes * v[:, None]).sum(-1)
        return v


class CapsNet(nn.Module):
    """Scores ten classes for images of 28 by 28 pixels."""

    def __init__(self, channels: int = 256, types: int = 32) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, channels, 9), nn.ReLU(), nn.Conv2d(channels, types * 8, 9, stride=2)
        )
        self.digits = DigitCapsules(types * 6 * 6)

    def forward(self, images: Tensor) -> Tensor:
        primary = self.convolutions(images).permute(0, 2, 3, 1).reshape(len(images), -1, 8)
        return self.digits(squash(primary)).norm(dim=-1)


def seconds_per_step(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> float:
    """The median time of a training step, after one step to warm up."""
    optimiser, times = torch.optim.Adam(model.parameters(), 1e-4), []
    for _ in range(steps + 1):
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        loss.item()  # Waits for a GPU to finish.
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--channels", type=int, default=256, help="channels of the first convolution")
    parser.add_argument("--types", type=int, default=32, help="types of primary capsules")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="training steps to time")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = CapsNet(args.channels, args.types).to(args.device)
    images = torch.rand(args.batch_size, 1, 28, 28, device=args.device)
    labels = torch.randint(10, (args.batch_size,), device=args.device)

    before = seconds_per_step(model, images, labels, args.steps)
    print(accelerate(model, images))
    after = seconds_per_step(model, images, labels, args.steps)
    print(f"whole step: {1000 * before:.1f} ms before, {1000 * after:.1f} ms after ({before / after:.1f}x)")


if __name__ == "__main__":
    main()
