"""Route a padded history of items to a few interest vectors, as MIND (Li et al., 2019) does.

    python examples/recommender.py

The users are synthetic: each likes three topics, and the task is to rank their next item.
"""

import argparse

import torch
from torch import Tensor, nn

from hcapsnet_ext import RoutingCapsules

TOPICS, ITEMS_PER_TOPIC, TOPICS_PER_USER = 40, 10, 3
ITEMS = TOPICS * ITEMS_PER_TOPIC
PADDING = ITEMS
SHORTEST, LONGEST = 5, 30
RECOMMENDED = TOPICS_PER_USER * ITEMS_PER_TOPIC


def sample_users(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Histories [count, LONGEST], padded at the end, and each user's next item."""
    liked = torch.randint(TOPICS, (count, TOPICS_PER_USER))
    topics = liked.gather(1, torch.randint(TOPICS_PER_USER, (count, LONGEST + 1)))
    items = topics * ITEMS_PER_TOPIC + torch.randint_like(topics, ITEMS_PER_TOPIC)
    is_padding = torch.arange(LONGEST) >= torch.randint(SHORTEST, LONGEST + 1, (count, 1))
    return items[:, 1:].masked_fill(is_padding, PADDING).to(device), items[:, 0].to(device)


class MultiInterest(nn.Module):
    def __init__(self, dim: int = 32, interests: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ITEMS + 1, dim)
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        # One matrix serves every position and interest, so the weights do not depend on the length.
        self.routing = RoutingCapsules(None, dim, interests, dim, share_weights="both", detach=True)
        # Only their initial logits set the interests apart. They are drawn once and saved with the model, so
        # that a user always gets the same interests.
        self.logits = nn.Buffer(torch.randn(LONGEST, interests))

    def forward(self, history: Tensor) -> Tensor:
        """Score every item [B, ITEMS] by the interest that suits it best."""
        logits = self.logits[: history.shape[1]]
        interests = self.routing(self.embedding(history), history != PADDING, logits=logits)
        return (interests @ self.embedding.weight[:ITEMS].T).amax(1)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = MultiInterest().to(args.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, args.steps + 1):
        history, next_item = sample_users(args.batch_size, args.device)
        loss = nn.functional.cross_entropy(model(history), next_item)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    history, next_item = sample_users(2000, args.device)
    with torch.no_grad():
        hits = (model(history).topk(RECOMMENDED).indices == next_item[:, None]).any(1)
    hit_rate = hits.float().mean().item()
    print(f"next item among the top {RECOMMENDED}: {hit_rate:.1%} (chance: {RECOMMENDED / ITEMS:.1%})")
    return hit_rate


if __name__ == "__main__":
    main()
