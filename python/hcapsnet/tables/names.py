"""Names from users' files: one spelling for each, and a bounded way to show them."""

import re
import unicodedata

LEVEL_NAME = re.compile(
    r"(sub|super|parent|child|coarse|medium|fine|main|top)?[ _-]?"
    r"(class|categor(y|ie)|group|label|type|kind|domain|kingdom|phylum|order|family|genus|species)s?"
    r"([ _]name)?|coarse|medium|fine|top|middle|leaf|make|brand|model|variant|(label_)?(level|rank|l)[ _]?\d+"
)


def clean_name(text: str) -> str:
    """One spelling for names that look alike: composed accents, single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def column_name(text: str) -> str:
    """`Species:` and `# species` both head the column `species`."""
    return clean_name(text).lower().removeprefix("# ").removesuffix(":").rstrip()


def default_level_names(depth: int) -> tuple[str, ...]:
    """Names for the levels of data that gives none."""
    usual = {1: ("class",), 2: ("coarse", "fine"), 3: ("coarse", "medium", "fine")}
    return usual.get(depth) or tuple(f"level{level + 1}" for level in range(depth))
