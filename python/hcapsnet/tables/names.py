"""Names in users' files: one spelling for each, and the words that tell what a name is for."""

import re
import unicodedata

LEVEL_NAME = re.compile(
    r"(sub|super|parent|child|coarse|medium|fine|main|top)?[ _-]?"
    r"(class|categor(y|ie)|group|label|type|kind|domain|kingdom|phylum|order|family|genus|species)s?"
    r"([ _]name)?|coarse|medium|fine|top|middle|leaf|make|brand|model|variant|(label_)?(level|rank|l)[ _]?\d+"
)
# Looser, for a column that is already known to hold labels: "articletype", "coarse class name (str)".
SOUNDS_LIKE_A_LEVEL = re.compile(
    rf"(.*[ _.-])?({LEVEL_NAME.pattern}|.*(class|category|type)|child|taxon|tribe|breed|variety|cultivar"
    r"|product|diagnosis|disease)( \(.*\))?"
)
# Not all that Pillow registers, which would make images of stray .pdf, .ico and .h5 files.
# It cannot read HEIC by itself, but such photos must be reported, not passed over.
IMAGE_NAME = re.compile(
    r".+\.(?:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|jp2|p[pgbn]m|hei[cf])", re.IGNORECASE | re.DOTALL
)


def clean_name(text: str) -> str:
    """One spelling for names that look alike: composed accents, single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\0", "").split())


def column_title(text: str) -> str:
    """`Species:` and `# Species` both head the column `Species`."""
    return clean_name(text).removeprefix("# ").removesuffix(":").rstrip()


def column_name(text: str) -> str:
    """The title in lower case, by which a column is found."""
    return column_title(text).lower()


def default_level_names(depth: int) -> tuple[str, ...]:
    """Names for the levels of data that gives none."""
    usual = {1: ("class",), 2: ("coarse", "fine"), 3: ("coarse", "medium", "fine")}
    return usual.get(depth) or tuple(f"level{level + 1}" for level in range(depth))
