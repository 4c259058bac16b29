"""The import paths that programs and pickles rely on, and the direction of the imports inside."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
from manual import text_of

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.models import MODELS
from hcapsnet.models.condition_cnn import ConditionCnn

DOCUMENTED = {
    "hcapsnet": "HCapsNet Hierarchy hierarchical_metrics load",
    "hcapsnet.data": "DataOptions Dataset Split load_dataset",
    "hcapsnet.decoding": "decode_argmax decode_path stop_when_unsure",
    "hcapsnet.errors": "UsageError",
    "hcapsnet.metrics": "hierarchical_metrics level_metrics",
    "hcapsnet.models": "MODELS",
    "hcapsnet.models.base": "Model Output Preset Shape Target",
    "hcapsnet.recipe": "Recipe",
    "hcapsnet.report": "plot_by_epoch write_report",
    "hcapsnet.settings": "Settings",
    "hcapsnet.training": "TrainConfig train",
}
# The classes that version 0.1 names in a pickle of a classifier, of its model or of a request.
PICKLED = {
    "hcapsnet.data.options": "DataOptions",
    "hcapsnet.hierarchy": "Hierarchy",
    "hcapsnet.models.convolutions": "Residual",
    "hcapsnet.models.decoders": "DenseDecoder FusedDecoder",
    "hcapsnet.models.hcapsnet": "Branch HCapsNet ParentTable",
    "hcapsnet.models.hcapsnet_presets": "Architecture",
    "hcapsnet.recipe": "Recipe",
    "hcapsnet.runs.classifier": "Classifier",
    "hcapsnet.runs.config": "DataRecord RunConfig",
    "hcapsnet.training.config": "TrainConfig",
}
# Each part may import those before it.
PARTS = [
    "__version__",
    "errors",
    "formatting",
    "limits",
    "tables",
    "hierarchy",
    "decoding",
    "metrics",
    "data",
    "settings",
    "recipe",
    "models",
    "runs",
    "training",
    "report",
    "reproduce",
    "cli",
]


@pytest.mark.parametrize(("module", "names"), [*DOCUMENTED.items(), *PICKLED.items()])
def test_documented_and_pickled_names_can_be_imported(module, names):
    imported = pkgutil.resolve_name(module)
    assert [name for name in names.split() if not hasattr(imported, name)] == []


class Mine(ConditionCnn):
    """Stands for a model from outside the package."""


def test_a_program_can_add_a_model_of_its_own(corners, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "mine", f"{__name__}:Mine")
    flags = ["--model", "mine", "--set", "width=0.02", "--epochs", "1", "--out", str(tmp_path)]
    assert main(["train", str(corners), *flags]) == 0
    assert isinstance(hcapsnet.load(tmp_path).model, Mine)


def test_the_manual_lists_the_public_names_and_only_such_as_exist():
    table = text_of("api.md", "What is public")
    rows = dict(re.findall(r"^\| `(hcapsnet[\w.]*)` \| (.*) \|$", table, re.MULTILINE))
    assert all(f"`{name}`" in rows[module] for module, names in DOCUMENTED.items() for name in names.split())
    for module, names in rows.items():
        for name in set(re.findall(r"`(\w+)`", names)) - {"ValueError"}:
            pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("part", PARTS[4:])
def test_imports_run_one_way(part):
    imported = set()
    root = Path(hcapsnet.__file__).parent
    for file in [*root.glob(f"{part}.py"), *root.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hcapsnet."):
                imported.add(node.module.split(".")[1])
            elif isinstance(node, ast.ImportFrom) and node.module == "hcapsnet":
                imported.update(alias.name for alias in node.names)
    if part == "models":  # unpickling a model asks `runs.upgrade` whether an older release made it
        imported.remove("runs")
    assert imported and imported <= set(PARTS[: PARTS.index(part) + 1])
