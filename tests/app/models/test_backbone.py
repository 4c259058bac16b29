import json
from http.client import IncompleteRead

import pytest
import timm
import torch
from torchvision import models
from training_support import TINY_FLAGS

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.models import backbone, pretrained
from hcapsnet.models.backbone import Backbone
from hcapsnet.models.hcapsnet_presets import Architecture
from hcapsnet.report import write_report
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.config import with_defaults

NAME = "torchvision/resnet18"


@pytest.fixture
def fetches(monkeypatch):
    """Puts a tiny network in every torchvision model's place, and notes when its weights are fetched."""
    fetches = []

    def features(name, weights, features_only):
        fetches.append(weights)
        network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.BatchNorm2d(8))
        torch.nn.init.constant_(network[0].weight, 0.125 if weights else 0.0)
        network.pretrained_cfg = {"input_size": (3, 224, 224), "mean": (0.5,) * 3, "std": (0.25,) * 3}
        return network

    monkeypatch.setattr(pretrained, "_from_torchvision", features)
    return fetches


def encoder(name, size, head="pooled", **settings):
    return Backbone((3, *size), Architecture(backbone=name, head=head, branches=(), **settings))


def chosen(name, device="cpu", **settings):
    with torch.device("meta"):
        return hcapsnet.HCapsNet.defaults(None, {"backbone": name, **settings}, torch.device(device))


def input_of(layer, classifier, images):
    seen = []
    layer.register_forward_pre_hook(lambda module, given: seen.append(given[0].flatten(1)))
    classifier.eval()(images)
    return seen[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "on_a_gpu", "on_a_cpu"),
    [
        ("timm/resnet18.a1_in1k", 224, 224),
        ("timm/vit_small_patch14_dinov2.lvd142m", 518, 140),
        ("timm/vit_tiny_patch16_384", 384, 160),
        ("timm/mixer_s16_224", 224, 224),
        ("timm/swinv2_tiny_window8_256", 256, 256),
        ("torchvision/efficientnet_b1", 240, 224),
    ],
)
def test_the_image_size_is_that_of_the_weights_or_what_a_cpu_can_afford(name, on_a_gpu, on_a_cpu):
    assert (chosen(name, "cuda").image_size, chosen(name).image_size) == (on_a_gpu, on_a_cpu)


@pytest.mark.filterwarnings("ignore:Mapping deprecated model name")
def test_an_older_name_has_the_size_and_normalisation_of_its_weights():
    with torch.device("meta"):
        expected = pretrained.create_network("timm/xception").pretrained_cfg
    assert (chosen("timm/xception", "cuda").image_size, expected["mean"]) == (299, (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("test_vit", 32),
        ("test_vit3", 32),
        ("test_convnext", 32),
        ("test_efficientnet", 32),
        ("test_resnet", 32),
        ("mobilenetv3_small_050", 32),
        ("xcit_nano_12_p16_224", 32),
        pytest.param("vit_small_patch14_reg4_dinov2", 28, marks=pytest.mark.slow),
        pytest.param("swin_tiny_patch4_window7_224", 64, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_pooled_head_gets_the_features_that_timms_classifier_sees(name, side):
    ours = encoder(f"timm/{name}", (side, side))
    whole = timm.create_model(
        name, num_classes=2, **{"img_size": side} if "vit" in name or "swin" in name else {}
    )
    assert not whole.load_state_dict(ours.network.state_dict(), strict=False).unexpected_keys
    images, expected = torch.rand(2, 3, side, side), whole.pretrained_cfg
    normalised = (images - torch.tensor(expected["mean"]).view(3, 1, 1)) / torch.tensor(expected["std"]).view(
        3, 1, 1
    )
    seen = input_of(whole.get_classifier(), whole, normalised)
    torch.testing.assert_close(ours(images).flatten(1), seen, atol=1e-5 * float(seen.abs().max()), rtol=0)


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("mobilenet_v3_small", "classifier.3"),
        ("googlenet", "fc"),
        pytest.param("densenet121", "classifier", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_pooled_head_gets_the_features_that_torchvisions_classifier_sees(name, last):
    ours = encoder(f"torchvision/{name}", (64, 64))
    whole = models.get_model(name, **{"init_weights": False, "transform_input": True} if last == "fc" else {})
    assert not whole.load_state_dict(ours.network.state_dict(), strict=False).unexpected_keys
    images, transform = torch.rand(2, 3, 64, 64), models.get_model_weights(name).DEFAULT.transforms()
    normalised = (images - torch.tensor(transform.mean).view(3, 1, 1)) / torch.tensor(transform.std).view(
        3, 1, 1
    )
    seen = input_of(whole.get_submodule(last), whole, normalised)
    torch.testing.assert_close(ours(images).flatten(1), seen, atol=1e-5 * float(seen.abs().max()), rtol=0)


@torch.no_grad()
def test_capsules_at_places_get_a_transformers_patches_after_its_final_norm():
    ours, images = encoder("timm/test_vit", (32, 48), "places"), torch.rand(2, 3, 32, 48)
    tokens = ours.network.forward_features((images - ours.mean) / ours.std)
    assert ours.output_shape == (64, 2, 3)
    torch.testing.assert_close(ours(images)[:, :, 1, 0], tokens[:, 1 + 3])


@pytest.mark.parametrize("features", ["final", "stages"])
@pytest.mark.parametrize(("size", "window", "stride"), [((64, 96), 2, 2), ((48, 48), 2, 1)])
def test_a_second_stage_is_pooled_and_follows_the_last(size, window, stride, features):
    one, two = (
        encoder("timm/test_resnet", size, "places", backbone_stages=stages, backbone_features=features)
        for stages in (1, 2)
    )
    two.load_state_dict(one.state_dict())
    images, third = torch.rand(2, 3, *size), []
    one.network.layer3.register_forward_hook(lambda module, given, features: third.append(features))
    last = one(images)
    pooled = third[0].unfold(2, window, stride).unfold(3, window, stride).mean((4, 5))
    torch.testing.assert_close(two(images), torch.cat([last, pooled], dim=1))
    assert two.output_shape == two(images).shape[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("timm/test_resnet", {"backbone_stages": 2}),
        ("timm/test_efficientnet", {"backbone_stages": 2}),
        (NAME, {}),
        *(
            (f"timm/{name}", {"backbone_rate": 0.005, "backbone_statistics": "kept"})
            for name in ("test_vit", "test_convnext", "xcit_nano_12_p16_224", "tiny_vit_5m_224", "levit_128s")
        ),
        *(
            (f"timm/{name}", {"backbone_rate": 0.001, "backbone_statistics": "kept"})
            for name in ("vit_small_patch14_dinov2.lvd142m", "vit_small_patch14_reg4_dinov2")
        ),
    ],
)
def test_only_a_plain_convolutional_network_is_tuned_at_the_full_rate(name, settings):
    assert chosen(name).settings == {"backbone_config": None, **settings}


def test_what_the_user_sets_wins_over_what_suits_the_backbone():
    request = TrainConfig(
        "photos", DataOptions(image_size=48), settings={"backbone": "timm/test_vit", "backbone_rate": "0"}
    )
    request = with_defaults(request, torch.device("cpu"))
    assert (request.settings["backbone_rate"], request.data_options.image_size) == (0, 48)


def test_a_network_from_a_folder_trains_and_opens_without_the_folder(corners, tmp_path):
    network, folder = timm.create_model("test_vit", depth=1, img_size=32), tmp_path / "network"
    folder.mkdir()
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    expected = {
        "input_size": [3, 32, 32],
        "mean": [0.25] * 3,
        "std": [0.5] * 3,
        "classifier": "head",
        "num_classes": 1000,
    }
    config = {"architecture": "test_vit", "model_args": {"depth": 1}, "pretrained_cfg": expected}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"backbone": f"timm/local-dir:{folder}", "backbone_rate": 0, "epochs": 1}
    run = train(TrainConfig(corners, settings=settings, out=tmp_path / "run", device="cpu", quiet=True))
    folder.rename(tmp_path / "gone")
    found = hcapsnet.load(run, "cpu").model.encoder
    assert (found.image_size, found.mean.flatten().tolist()) == ((32, 32), [0.25] * 3)
    torch.testing.assert_close(found.network.blocks.state_dict(), network.blocks.state_dict())
    with pytest.raises(UsageError, match=r"cannot read timm's config\.json"):
        chosen(settings["backbone"])


def test_a_download_that_breaks_off_is_one_line(monkeypatch):
    def broken(*_, **__):
        raise IncompleteRead(b"half", 4)

    ours = encoder("timm/test_resnet", (32, 32))
    monkeypatch.setattr(backbone, "create_network", broken)
    with pytest.raises(UsageError, match="could not fetch the weights of timm/test_resnet: IncompleteRead"):
        ours.load_pretrained()


def test_a_size_that_leaves_part_of_a_patch_is_refused():
    with pytest.raises(UsageError, match="--image-size a multiple of 16"):
        encoder("timm/test_vit", (40, 40))


@pytest.mark.slow
def test_a_backbone_alone_is_fine_tuned_at_its_own_size(fetches, corners, tmp_path, capsys):
    assert main(["train", str(corners), "--backbone", NAME, "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert f"on the pretrained {NAME}" in capsys.readouterr().out
    assert f"on the pretrained {NAME}" in write_report([tmp_path]).read_text(encoding="utf-8")
    classifier = hcapsnet.load(tmp_path)
    assert (classifier.config.recipe_name, classifier.config.image_shape) == ("fine-tune", (1, 224, 224))
    convolution, norm = classifier.model.encoder.network
    assert convolution.weight.ne(0.125).any() and norm.running_mean.any()
    assert fetches.count(True) == 1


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
