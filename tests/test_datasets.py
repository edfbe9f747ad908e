"""Data sets, data frames and single images, as programs hand them over."""

from io import BytesIO

import pytest
from listings import read
from support import pictures, quick_learner, write_photos
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sril import SrilError
from sril.data import sources

PICTURE = pictures("any", 1)[0]


def labels(source, split="train"):
    return [photo.label for photo in read(source, split).items]


@pytest.fixture
def folder(tmp_path):
    return lambda names, **options: ImageFolder(
        write_photos(tmp_path / names, dict.fromkeys(names, 1)), **options
    )


def test_a_torch_dataset_brings_its_class_names(pets):
    learner = quick_learner()
    learner.learn(Subset(ImageFolder(pets, transforms.ToTensor()), range(6, 24)))
    assert learner.info()["photos_per_class"] == {"cat": 6, "dog": 12}


def test_each_part_of_a_joined_dataset_keeps_its_own_names(folder):
    joined = folder("ab") + Subset(folder("cde"), [2, 0])
    assert labels(joined) == ["a", "b", "e", "c"]
    assert labels(Subset(joined, [3, 0, -2])) == ["c", "a", "e"]


def test_renumbered_labels_keep_their_names(folder):
    assert labels(folder("abc", target_transform=[1, 2, 0].__getitem__)) == ["a", "b", "c"]
    assert labels(folder("abc", target_transform=lambda label: label + 10)) == ["a", "b", "c"]

    class Reversed(Subset):
        def __getitem__(self, index):
            image, label = self.dataset[self.indices[index]]
            return image, 2 - label

        __getitems__ = None

    assert labels(Reversed(folder("abc"), [0, 2])) == ["a", "c"]


def test_merged_labels_need_new_names(folder):
    merged = folder("abc", target_transform=lambda label: label // 2)
    with pytest.raises(SrilError, match="'a' and 'b' the same label"):
        labels(merged)
    merged.classes = ["early", "late"]
    assert labels(merged) == ["early", "early", "late"]
    merged.classes = ["early"]
    with pytest.raises(SrilError, match="label 1 but has 1 class"):
        labels(merged)


def test_triples_and_dictionaries():
    assert labels([(PICTURE, "cat", 0), (PICTURE, 7, 1)]) == ["cat", "7"]
    assert labels([{"img": PICTURE, "label": "cat", "id": 1}]) == ["cat"]
    splits = {"train": [(PICTURE, "cat")], "validation": [(PICTURE, "dog")]}
    assert (labels(splits), labels(splits, "test")) == (["cat"], ["dog"])
    with pytest.raises(SrilError, match="labels are missing"):
        labels([PICTURE])


def test_a_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "file": ["a.jpg", "b.jpg", "c.jpg"],
            "breed": pandas.Categorical(["pug", "husky", "pug"]),
            "is_valid": [False, False, True],
        },
        index=[7, 3, 5],
    )
    assert [(p.name, p.label) for p in read(frame).items] == [("a.jpg", "pug"), ("b.jpg", "husky")]
    assert [photo.name for photo in read(frame, "test").items] == ["c.jpg"]
    assert labels(pandas.DataFrame({"x": [PICTURE] * 2, "y": [1.0, 2.0]})) == ["1", "2"]
    for missing in (["pug", None], [1, None], pandas.array([1, None], "Int64")):
        with pytest.raises(SrilError, match="row 1: the label is missing"):
            labels(pandas.DataFrame({"path": ["a.jpg", "b.jpg"], "label": missing}))


def test_a_hugging_face_dataset(pets):
    datasets = pytest.importorskip("datasets")
    files = [str(pets / name / "0-0.png") for name in ("dog", "cat")]
    features = datasets.Features(
        picture=datasets.Image(), animal=datasets.ClassLabel(names=["dog", "cat"])
    )

    def dataset(numbers):
        return datasets.Dataset.from_dict({"picture": files, "animal": numbers}, features)

    splits = datasets.DatasetDict(
        train=dataset([0, 1]), validation=dataset([1, 1]), test=dataset([-1, -1])
    )
    assert [(p.name, p.label) for p in read(splits).items] == [(files[0], "dog"), (files[1], "cat")]
    assert labels(splits, "test") == ["cat", "cat"]
    assert labels(splits["train"].with_format("numpy")) == ["dog", "cat"]
    assert labels(splits["train"].to_iterable_dataset()) == ["dog", "cat"]
    with pytest.raises(SrilError, match="label is missing"):
        labels(splits["test"])


@pytest.mark.parametrize("wrap", [bytes, bytearray, BytesIO])
def test_a_files_bytes_are_one_image(wrap, pets):
    assert sources.unlabelled(wrap((pets / "cat/0-0.png").read_bytes())).expected == 1
