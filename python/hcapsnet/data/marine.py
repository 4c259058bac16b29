"""Marine-tree, from the user's own download: its licence forbids redistribution."""

from dataclasses import replace
from pathlib import Path

from hcapsnet.data.listing import Entry, Listing, label_entries, spell_out_hierarchy
from hcapsnet.data.manifest import image_names
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.names import default_level_names
from hcapsnet.tables.table import read_table

_VAL_FRACTION = 0.12
_EXPECTED = (
    "Download it through github.com/tboone91/Marine-tree, and pass --data-dir with the folder that holds "
    "marine_images/ (unzipped), train_labels_comb.csv and test_labels_comb.csv"
)


def list_marine_tree(options: DataOptions, hierarchy: Hierarchy | None) -> Listing:
    """The combined temperate and tropical set, with the hierarchy that its first levels spell out."""
    depth = options.marine_depth
    root = Path(options.data_dir or ".")
    if options.data_dir is None or not (root / "marine_images").is_dir():
        raise UsageError(f"marine-tree needs a --data-dir that holds marine_images/. {_EXPECTED}")

    entries = []
    for split in ("train", "test"):
        # The dataset's code says "comb" and its README "comp".
        if not (file := min(root.glob(f"{split}_labels_com[bp].csv"), default=None)):
            raise UsageError(f"{root} has no {split}_labels_comb.csv. {_EXPECTED}")
        table = read_table(file, options.for_manifest())
        labels = table.class_names([f"label_level_{level}" for level in range(depth)])
        for name, row in zip(image_names(table, "fname"), labels.rows, strict=True):
            entries.append(Entry(name, root / "marine_images" / name, row.cells, split))
    hierarchy = hierarchy or spell_out_hierarchy(entries, default_level_names(depth))
    return replace(label_entries(entries, hierarchy, by_position=True), val_fraction=_VAL_FRACTION)
