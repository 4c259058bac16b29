import pytest
import torch
from training_support import TINY_FLAGS

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.models import backbone
from hcapsnet.models.backbone import Backbone, describe
from hcapsnet.report import write_report
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.config import with_defaults

NAME = "torchvision/resnet18"


@pytest.fixture
def fetches(monkeypatch):
    """Puts a tiny network in every torchvision model's place, and notes when its weights are fetched."""
    fetches = []

    def features(name, pretrained):
        fetches.append(pretrained)
        network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.BatchNorm2d(8))
        torch.nn.init.constant_(network[0].weight, 0.125 if pretrained else 0.0)
        return network

    monkeypatch.setattr(backbone, "_torchvision_features", features)
    return fetches


@pytest.mark.parametrize(
    ("name", "side", "mean"),
    [
        ("timm/resnet18.a1_in1k", 224, 0.485),
        ("timm/vit_small_patch14_dinov2.lvd142m", 518, 0.485),
        ("timm/vit_base_patch16_384", 384, 0.5),
        ("torchvision/efficientnet_v2_l", 480, 0.5),
        ("torchvision/inception_v3", 299, 0.5),
    ],
)
def test_size_and_normalisation_are_those_of_the_weights(name, side, mean):
    assert (describe(name).side, describe(name).mean[0]) == (side, mean)


@pytest.mark.parametrize(("name", "last"), [("googlenet", "inception5b"), ("inception_v3", "Mixed_7c")])
def test_networks_with_side_heads_give_torchvisions_features(name, last, monkeypatch):
    from torchvision import models

    whole, seen = models.get_model(name, init_weights=False, transform_input=True).eval(), []
    getattr(whole, last).register_forward_hook(lambda module, given, features: seen.append(features))
    monkeypatch.setattr(models, "get_model", lambda name, **options: whole)
    images, transform = torch.rand(1, 3, 80, 80), models.get_model_weights(name).DEFAULT.transforms()
    with torch.no_grad():
        whole(
            (images - torch.tensor(transform.mean).view(3, 1, 1)) / torch.tensor(transform.std).view(3, 1, 1)
        )
        encoder, inputs = Backbone(f"torchvision/{name}", (3, 80, 80)), []
        encoder.network.register_forward_pre_hook(lambda module, given: inputs.append(given[0]))
        torch.testing.assert_close(encoder(images), seen[0])
    torch.testing.assert_close(inputs[0], 2 * images - 1)


@pytest.mark.parametrize(("size", "window", "stride"), [((64, 96), 2, 2), ((48, 48), 2, 1)])
def test_a_second_stage_is_pooled_and_follows_the_last(size, window, stride):
    one, two = (Backbone("timm/test_resnet", (3, *size), stages=stages) for stages in (1, 2))
    two.load_state_dict(one.state_dict())
    images, third = torch.rand(2, 3, *size), []
    one.network.layer3.register_forward_hook(lambda module, given, features: third.append(features))
    last = one(images)
    pooled = third[0].unfold(2, window, stride).unfold(3, window, stride).mean((4, 5))
    torch.testing.assert_close(two(images), torch.cat([last, pooled], dim=1))
    assert two.output_shape == two(images).shape[1:]


def test_a_second_stage_of_torchvisions_is_refused():
    with pytest.raises(UsageError, match="needs a timm backbone"):
        Backbone(NAME, (3, 64, 64), stages=2)


@pytest.mark.parametrize(
    ("name", "given", "stages"),
    [
        ("timm/test_resnet", {}, 2),
        ("timm/test_resnet", {"backbone_stages": 1}, 1),
        ("timm/test_vit", {}, 1),
        (NAME, {}, 1),
    ],
)
def test_a_run_keeps_the_stages_that_suit_its_backbone(name, given, stages, corners, tmp_path, monkeypatch):
    create = backbone._create
    monkeypatch.setattr(
        backbone, "_create", lambda name, size, pretrained, **more: create(name, size, False, **more)
    )
    settings = {"backbone": name, "epochs": 1, "steps_per_epoch": 1, **given}
    request = TrainConfig(corners, DataOptions(image_size=32), settings=settings, out=tmp_path, quiet=True)
    assert hcapsnet.load(train(request)).model.encoder.stages == stages


def test_a_size_that_leaves_part_of_a_patch_is_refused():
    with pytest.raises(UsageError, match="--image-size a multiple of 16"):
        Backbone("timm/vit_tiny_patch16_224", (3, 40, 40)).load_pretrained()


def test_a_backbone_alone_is_fine_tuned_at_its_own_size(fetches, corners, tmp_path, capsys):
    assert main(["train", str(corners), "--backbone", NAME, "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert f"on the pretrained {NAME}" in capsys.readouterr().out
    assert f"on the pretrained {NAME}" in write_report([tmp_path]).read_text(encoding="utf-8")
    classifier = hcapsnet.load(tmp_path)
    assert (classifier.config.recipe_name, classifier.config.image_shape) == ("fine-tune", (1, 224, 224))
    convolution, norm = classifier.model.encoder.network
    assert convolution.weight.ne(0.125).any() and norm.running_mean.any()
    assert fetches.count(True) == 1


@pytest.mark.parametrize(
    ("name", "given", "rate"),
    [("test_resnet", {}, None), ("test_vit", {}, 0.005), ("test_vit", {"backbone_rate": 0}, 0)],
)
def test_a_backbone_without_batch_norm_is_tuned_more_gently(name, given, rate):
    request = TrainConfig("photos", settings={"backbone": f"timm/{name}", **given})
    assert with_defaults(request, torch.device("cpu")).settings.get("backbone_rate") == rate


def test_a_frozen_backbone_does_not_change_and_gets_no_gradients(fetches, corners, tmp_path):
    settings = {"backbone": NAME, "backbone_rate": 0, "epochs": 1}
    model = hcapsnet.load(train(TrainConfig(corners, settings=settings, out=tmp_path, quiet=True))).model
    convolution, norm = model.encoder.network
    assert convolution.weight.eq(0.125).all()
    torch.testing.assert_close(norm.cpu().state_dict(), torch.nn.BatchNorm2d(8).state_dict(), rtol=0, atol=0)
    assert not any(parameter.requires_grad for parameter in model.encoder.parameters())


def test_another_recipe_keeps_the_datas_size(fetches, corners, tmp_path):
    assert main(["train", str(corners), *TINY_FLAGS, "--backbone", NAME, "--out", str(tmp_path)]) == 0
    assert hcapsnet.load(tmp_path).config.image_shape == (1, 8, 8)
