"""`--set routing=NAME`, from training to the exported model."""

import onnxruntime
import pytest
import torch
from training_support import assert_same_run, tiny_request, tree

import hcapsnet
from hcapsnet.models.branches import ROUTINGS
from hcapsnet.report import write_report
from hcapsnet.runs.export import export_onnx
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.inheriting import inherit_weights
from hcapsnet.training.loop import Trainer

pytestmark = pytest.mark.slow

OTHERS = [name for name in ROUTINGS if name != "dynamic"]


def build(hierarchy, recipe, routing):
    settings = {"routing": routing, "encoder": "C16"}
    implied = hcapsnet.HCapsNet.defaults("quick", settings, torch.device("cpu")).settings
    preset = hcapsnet.HCapsNet.presets[recipe]((1, 4, 4), 100).updated(implied | settings)
    return hcapsnet.HCapsNet(hierarchy, (1, 4, 4), preset.architecture).eval()


@pytest.fixture(scope="module", params=OTHERS)
def run(request, corners, tmp_path_factory):
    settings = {"routing": request.param, "epochs": 8, "learning_rate": 0.02, "mixup": 0, "erase": 0}
    return train(tiny_request(corners, tmp_path_factory.mktemp(request.param), settings))


def test_each_routing_learns_and_resumes_bit_for_bit(run, corners, tmp_path, monkeypatch):
    assert RunFolder(run).read_metrics()["leaves"]["accuracy"] == 1
    config, finish = hcapsnet.load(run).config, Trainer._finish_epoch
    settings = config.recipe.to_dict() | config.architecture.to_dict()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Trainer,
            "_finish_epoch",
            lambda trainer: 1 / (4 - len(trainer.progress.history)) and finish(trainer),
        )
        train(tiny_request(corners, tmp_path, settings))
    assert_same_run(train(TrainConfig(out=tmp_path, resume=True, device="cpu", quiet=True)), run)


def test_each_routing_is_reported_and_exported(run, corners, tmp_path):
    assert "100.00" in write_report([run], tmp_path).read_text(encoding="utf-8")
    classifier = hcapsnet.load(run, "cpu")
    export_onnx(classifier, tmp_path / "model.onnx")
    pixels = classifier.test_split()[0].images(range(3))
    *found, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels.numpy()})
    torch.testing.assert_close(
        list(map(torch.from_numpy, found)), classifier.scores(pixels), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("recipe", ["quick", "efficient", "fine-tune"])
@pytest.mark.parametrize("routing", OTHERS)
def test_each_routing_gives_scores_from_0_to_1_and_gradients_for_all_weights(routing, recipe):
    model, images = build(tree(2, 5), recipe, routing), torch.randn(3, 1, 4, 4)
    assert type(model.branches[0].routing).__name__.lower().startswith(routing)
    with torch.autocast("cpu", torch.bfloat16, enabled=recipe != "quick"):  # as those recipes may train
        scores = torch.cat(model(images).scores, dim=1)
    assert scores.shape == (3, 7) and scores.min() >= 0 and scores.max() <= 1
    gradients = torch.autograd.grad(scores[:, [0, -1]].sum(), list(model.branches.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    for coupling in model.coupling_maps(images):
        torch.testing.assert_close(coupling.sum(1), torch.ones_like(coupling[:, 0]))


@pytest.mark.parametrize(("inputs", "iterations"), [(8, 1), (512, 2), (2304, 3)])
def test_an_em_class_starts_below_the_margin_without_inputs_and_rises_with_them(inputs, iterations):
    torch.manual_seed(0)
    layer = ROUTINGS["em"](inputs, 8, 2, 16, iterations=iterations, init_std=0.02)
    poses = torch.randn(4, inputs, 8)
    _, without_inputs = layer(poses, torch.zeros(4, inputs))
    _, with_inputs = layer(poses, torch.ones(4, inputs))
    assert without_inputs.max() < 0.1 and with_inputs.mean() > 0.5


@pytest.mark.parametrize("routing", OTHERS)
def test_a_warm_start_moves_every_weight_of_a_class_with_it(routing):
    earlier, later = (
        build(hcapsnet.Hierarchy.from_rows(["kind"], [[name] for name in names]), "efficient", routing)
        for names in ("abc", "cab")
    )
    with torch.no_grad():
        for parameter in earlier.branches.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    inherit_weights(later, earlier)
    images = torch.randn(2, 1, 4, 4)
    torch.testing.assert_close(later(images).scores[0], earlier(images).scores[0][:, [2, 0, 1]])
