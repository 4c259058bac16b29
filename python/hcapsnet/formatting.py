"""Figures as people read them."""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}"
