"""An image that a run was trained on is never scored as a test image."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from training_support import tiny_request, write_corners

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.errors import UsageError
from hcapsnet.report import write_report
from hcapsnet.runs.folder import RunFolder
from hcapsnet.runs.upgrade import OLD_DATA_OPTIONS
from hcapsnet.training import TrainConfig, train

OLD_RUN = Path(__file__).with_name("format-1-run")
OPTIONS = DataOptions(val_fraction=0.25)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("held_out")
    return train(
        tiny_request(write_corners(root / "data"), root / "run", {"epochs": 1}, data_options=OPTIONS)
    )


@pytest.fixture
def data(tmp_path):
    """A copy of the data of both runs."""
    return write_corners(tmp_path / "data")


def pictures_of(split):
    return sorted(image.numpy().tobytes() for image in split.images(range(len(split))))


def rename(data):
    for file in list(data.rglob("*.png")):
        file.rename(file.with_stem(f"photo {file.stem}"))


def renumber(data):
    """The same names as before, on other pictures."""
    rename(data)
    for file in list(data.rglob("*.png")):
        file.rename(file.with_stem(str((int(file.stem[-1]) + 1) % 10)))


def convert(data):
    for file in list(data.rglob("*.png")):
        Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()


def add(data):
    for file in list(data.rglob("*.png")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))


def delete_training_images(data):
    for name in load_dataset(data, OPTIONS).train.names[::2]:
        (data / name).unlink()


CHANGES = [rename, renumber, convert, add, delete_training_images]


def resume(run, data, epochs):
    return train(
        TrainConfig(data, out=run, resume=True, settings={"epochs": epochs}, quiet=True, device="cpu")
    )


@pytest.mark.parametrize("change", CHANGES)
def test_the_test_images_are_found_again(trained, data, change):
    expected = pictures_of(load_dataset(data, OPTIONS).test)
    change(data)
    split, skipped = hcapsnet.load(trained).test_split(data, moved=True)
    assert (pictures_of(split), skipped) == (expected, ())


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_is_not_resumed_on_another_split(trained, data, change, tmp_path):
    change(data)
    with pytest.raises(UsageError, match="not those that the run was started with"):
        resume(shutil.copytree(trained, tmp_path / "run"), data, 2)


def test_lost_test_images_are_counted_and_never_replaced(trained, data, tmp_path):
    run = resume(shutil.copytree(trained, tmp_path / "run"), data, 1)
    first, *rest = load_dataset(data, OPTIONS).test.names
    (data / first).unlink()
    split, skipped = hcapsnet.load(run).test_split()
    assert (sorted(split.names), skipped) == (
        sorted(rest),
        ("1 of the run's 8 test images: changed or gone",),
    )
    assert "The data has changed" in write_report([run]).read_text(encoding="utf-8")
    for file in data.rglob("*.png"):
        Image.open(file).resize((9, 9)).save(file)
    with pytest.raises(UsageError, match="none of the run's 8 test images"):
        hcapsnet.load(run).evaluate()


@pytest.mark.parametrize("old", [False, True])
def test_other_data_loses_the_images_that_were_seen(trained, data, old):
    classifier = hcapsnet.load(OLD_RUN if old else trained)
    split, (line,) = classifier.test_split(data)
    assert pictures_of(split) == pictures_of(load_dataset(data).test)
    assert line.startswith("32 images that the run was trained or validated on")


def test_training_images_are_scored_only_on_request(trained, data, capsys):
    for name in load_dataset(data).test.names:
        (data / name).unlink()
    assert main(["evaluate", str(trained), str(data)]) == 2
    assert "--allow-seen" in capsys.readouterr().err
    assert main(["evaluate", str(trained), str(data), "--allow-seen", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["images"] == 32 and "on 32 of the 32 images" in output.err


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_of_the_first_version_is_refused_on_changed_data(data, change, tmp_path):
    change(data)
    for place, moved in ((data, True), (shutil.copytree(data, tmp_path / "corners"), False)):
        with pytest.raises(UsageError, match="cannot tell which images this run was trained on"):
            hcapsnet.load(OLD_RUN).evaluate(place, moved=moved)
    with pytest.raises(UsageError, match=r"not those that the run was started with|cannot tell which images"):
        resume(shutil.copytree(OLD_RUN, tmp_path / "run"), data, 7)


def test_a_run_of_the_first_version_scores_other_data_without_its_own_only_on_request(tmp_path):
    later = write_corners(tmp_path / "later", 3, seed=1)
    with pytest.raises(UsageError, match="--allow-seen"):
        hcapsnet.load(OLD_RUN).evaluate(later)
    metrics = hcapsnet.load(OLD_RUN).evaluate(later, allow_seen=True)
    assert (metrics["images"], metrics["seen"]) == (12, None)


def test_a_copy_in_the_drawn_split_of_a_run_of_the_first_version_is_left_out(data):
    dataset = load_dataset(data)
    shutil.copy(data / dataset.train.names[0], data / dataset.test.names[0])
    split, (line,) = hcapsnet.load(OLD_RUN).test_split(data, moved=True)
    assert split.names == dataset.test.names[1:] and dataset.test.names[0] in line


def test_a_run_of_the_first_version_keeps_its_split_beside_a_flag_that_it_never_read(data, write, tmp_path):
    rows = [f"{file},{'-'.join(file.parts[-3:-1])},{file.stem < '3'}" for file in data.rglob("*.png")]
    manifest = write("\n".join(["path,labels,is_valid", *rows]))
    options = DataOptions(levels="labels", ignore_split_flags=True)
    run = train(tiny_request(manifest, tmp_path / "run", {"epochs": 1}, data_options=options))
    stored = torch.load(run / "checkpoint.pt")
    del stored["images"], stored["config"]["data"]["options"]["ignore_split_flags"]
    torch.save(stored, run / "checkpoint.pt")
    assert pictures_of(hcapsnet.load(run).test_split()[0]) == pictures_of(load_dataset(data).test)
    assert RunFolder(resume(run, None, 2)).read_metrics()["images"] == 8


def test_resuming_keeps_classes_that_the_files_do_not_spell_out(data, write, tmp_path, caplog):
    table = "row,side\ntop,left\ntop,right\nbottom,left\nbottom,right\n"
    options = DataOptions(hierarchy=write(table + "middle,left\n"), repeated_names="distinct")
    run = train(tiny_request(data, tmp_path / "run", {"epochs": 1}, data_options=options))
    write(table)
    assert RunFolder(resume(run, None, 2)).read_config().hierarchy.sizes == (3, 5)
    assert "goes on with the stored one" in caplog.text


def test_a_run_of_the_first_version_learns_its_images_when_it_is_resumed(data, tmp_path):
    run = resume(shutil.copytree(OLD_RUN, tmp_path / "run"), data, 7)
    expected = pictures_of(load_dataset(data).test)
    renumber(data)
    assert pictures_of(hcapsnet.load(run).test_split()[0]) == expected


@pytest.mark.parametrize("allowed", [False, True])
def test_copies_are_left_out_unless_allowed_and_later_ones_always(tmp_path, allowed):
    write_corners(tmp_path / "data/train", 4)
    write_corners(tmp_path / "data/test", 1, seed=1)
    folder = tmp_path / "data/train/top/left"
    shutil.copy(folder / "1.png", tmp_path / "data/test/top/left/early.png")
    options = DataOptions(allow_copies=allowed)
    run = train(tiny_request(tmp_path / "data", tmp_path / "run", {"epochs": 1}, data_options=options))
    assert RunFolder(run).read_metrics()["images"] == hcapsnet.load(run).evaluate()["images"] == 4 + allowed
    assert ("early.png" in RunFolder(run).read_config().data.note) == allowed

    shutil.copy(folder / "2.png", tmp_path / "data/test/top/left/late.png")
    metrics = hcapsnet.load(run).evaluate()
    assert (metrics["images"], metrics["seen"]) == (4 + allowed, allowed)
    assert "late.png" in metrics["skipped"][0]
    assert RunFolder(resume(run, None, 2)).read_metrics()["images"] == 4 + allowed


def test_a_test_folder_may_grow_but_not_by_training_images_saved_again(tmp_path):
    write_corners(tmp_path / "data/train", 4)
    test = write_corners(tmp_path / "data/test", 1, seed=1) / "top/left"
    classifier = hcapsnet.load(train(tiny_request(tmp_path / "data", tmp_path / "run", {"epochs": 1})))
    Image.new("L", (8, 8), 7).save(test / "new.png")
    split, skipped = classifier.test_split()
    assert (len(split), skipped) == (5, ())

    (test / "new.png").unlink()
    Image.open(trained_on := tmp_path / "data/train/top/left/2.png").save(test / "2.jpg")
    trained_on.unlink()
    split, (line,) = classifier.test_split()
    assert len(split) == 4 and "may be training images" in line and "2.jpg" in line

    (test / "2.jpg").unlink()
    (test / "0.png").unlink()
    assert classifier.test_split()[1] == ("1 of the run's 4 test images: changed or gone",)


def test_a_limited_test_folder_gives_the_same_images_after_renaming(tmp_path):
    write_corners(tmp_path / "data/train", 4)
    write_corners(tmp_path / "data/test", seed=1)
    options = DataOptions(test_limit=4)
    run = train(tiny_request(tmp_path / "data", tmp_path / "run", {"epochs": 1}, data_options=options))
    expected = pictures_of(load_dataset(tmp_path / "data", options).test)
    rename(tmp_path / "data")
    assert pictures_of(hcapsnet.load(run).test_split()[0]) == expected


def test_a_run_with_no_record_leaves_every_copy_out_of_its_test_folder(tmp_path):
    write_corners(tmp_path / "data/train", 4)
    write_corners(tmp_path / "data/test", 1, seed=1)
    run = train(tiny_request(tmp_path / "data", tmp_path / "run", {"epochs": 1}))
    stored = torch.load(run / "checkpoint.pt")
    del stored["images"]
    torch.save(stored, run / "checkpoint.pt")
    shutil.copy(tmp_path / "data/train/top/left/2.png", tmp_path / "data/test/top/left/late.png")
    assert hcapsnet.load(run).evaluate()["images"] == 4
    assert RunFolder(resume(run, None, 2)).read_metrics()["images"] == 4


def test_a_limit_may_be_lowered_or_raised(data, tmp_path):
    request = tiny_request(data, tmp_path / "run", {"epochs": 1}, data_options=DataOptions(test_limit=6))
    classifier = hcapsnet.load(train(request))
    assert [classifier.evaluate(test_limit=limit)["images"] for limit in (4, 6, 100)] == [4, 6, 8]


def test_training_on_from_a_run_never_tests_on_its_images(trained, data):
    earlier = hcapsnet.load(trained).image_record
    fresh = write_corners(data.with_name("fresh"), seed=1)
    for file in fresh.rglob("*.png"):
        shutil.copy(file, (data / file.relative_to(fresh)).with_stem(f"new {file.stem}"))
    drawn = load_dataset(data, DataOptions(split_seed=1, image_size=12))
    tested = set(hcapsnet.load(trained).test_split()[0].names)
    dataset = drawn.after(earlier)
    assert dataset.test.names == [name for name in drawn.test.names if "new" in name or name in tested]
    assert len(dataset.test) < len(drawn.test) and len(dataset.record.earlier) == 32


def test_training_on_from_a_run_never_tests_on_its_groups(trained, data):
    earlier = hcapsnet.load(trained).image_record
    seen = load_dataset(data, OPTIONS).train.names
    for file in write_corners(data.with_name("fresh"), seed=1).rglob("*.png"):
        name = "/".join(file.parts[-3:])
        shutil.copy(file, (data / name).with_stem(f"{file.stem} again"))
    drawn = load_dataset(data, DataOptions(group_by=r".*/\d", test_fraction=0.5))
    names = drawn.after(earlier).test.names
    assert any(name.replace(" again", "") in seen for name in drawn.test.names)
    assert names and not any(name.replace(" again", "") in seen for name in names)


def test_separate_tables_reach_the_run_and_its_later_commands(data, write, tmp_path):
    for split, numbers in {"train": "012345", "val": "6", "test": "789"}.items():
        rows = [f"{file},{'-'.join(file.parts[-3:-1])}" for file in data.rglob(f"[{numbers}].png")]
        write("\n".join(["path,Label", *rows]), f"{split}.csv")
    options = DataOptions(val_data=tmp_path / "val.csv", test_data=tmp_path / "test.csv")
    run = train(tiny_request(tmp_path / "train.csv", tmp_path / "run", {"epochs": 1}, data_options=options))
    assert RunFolder(resume(run, None, 2)).read_metrics()["images"] == 12
    moved = (tmp_path / "test.csv").rename(tmp_path / "moved.csv")
    assert list(hcapsnet.load(run).evaluate(test_data=moved)["accuracy"]) == ["Label"]


def test_a_stored_run_keeps_the_classes_and_files_that_it_had(tmp_path):
    for split, seed in (("training_set", 0), ("test_set", 1)):
        write_corners(tmp_path / "data" / split, 3, seed)
    shutil.move(tmp_path / "data/test_set/top/left/0.png", tmp_path / "data/test_set/top/left/0")
    options = DataOptions(**OLD_DATA_OPTIONS)
    run = train(tiny_request(tmp_path / "data", tmp_path / "run", {"epochs": 1}, data_options=options))
    stored = torch.load(run / "checkpoint.pt")
    for name in OLD_DATA_OPTIONS:
        del stored["config"]["data"]["options"][name]
    torch.save(stored, run / "checkpoint.pt")
    classifier = hcapsnet.load(resume(run, None, 2))
    assert classifier.hierarchy.classes[0] == ("test_set", "training_set")
    assert (len(classifier.image_record.train), classifier.evaluate()["images"]) == (15, 8)


@pytest.mark.slow
def test_the_pixel_range_is_stored_and_used_by_predict_and_export(data, tmp_path, capsys):
    for file in data.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file), np.uint16) * 16).save(file)
    run = train(tiny_request(data, tmp_path / "run", {"epochs": 1}))
    classifier = hcapsnet.load(run)
    assert classifier.config.data.options.pixel_range == (0, 239 * 16)
    split, _ = classifier.test_split()
    pixels, file = split.images([0]), data / split.names[0]
    assert pixels.max() > 150
    for image in (file, Image.open(file)):
        torch.testing.assert_close(classifier.scores(image), classifier.scores(pixels))
    main(["predict", str(run), str(file), "--json"])
    assert json.loads(capsys.readouterr().out)[0]["scores"] == pytest.approx(
        classifier.predict(pixels)[0].scores
    )
    assert main(["export", str(run), "--out", str(tmp_path / "model.onnx")]) == 0
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["pixel_range"]) == [0, 239 * 16]
    with pytest.raises(UsageError, match="cannot resume with pixel_range"):
        train(TrainConfig(out=run, resume=True, data_options=DataOptions(pixel_range=(0, 9))))
