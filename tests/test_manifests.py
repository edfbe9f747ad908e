"""Tables of photos and labels, as people, spreadsheets and labelling tools save them."""

from pathlib import Path

import openpyxl
import pytest
from listings import classes, found, read, touch, write

from sril import SrilError
from sril.data import folders, manifest

BOTH = {"data/p/a.jpg": "café", "data/p/b.jpg": "dog"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\np/a.jpg,café\np/b.jpg,dog\n", "utf-8"),
        ("p/a.jpg,café\np/b.jpg,dog", "utf-8-sig"),
        ("sep=;\r\nClass;File Name;\r\ncafé;p\\a.jpg;\r\n;;\r\ndog;p\\b.jpg;\r\n", "cp1252"),
        ("Our stock\n\nid\tPhoto\tLabel\n1\tp/a.jpg\tcafé \n2\tp/b.jpg\tdog\n", "utf-16"),
        ("path|label\np/a.jpg|café\np/b.jpg|dog\n", "utf-16-le"),
        ('path, label\r"p/a.jpg", "café"\rp/b.jpg, dog\r', "utf-8"),
        ("Made by,Ann\nBild,Art\np/a.jpg,café\nBild,Art\np/b.jpg,dog", "utf-8"),
        (",path,breed\n0,p/a.jpg,café\n1,p/b.jpg,dog", "utf-8"),
        ("path,label\np/a,café\np/b.jpg,dog", "utf-8"),
        ("p/a,café\np/B.JPG,dog", "utf-8"),
        ("id,label\na,café\nb,dog", "utf-8"),
        ("ImageId,LabelName\na.jpg,café\nb.jpg,dog", "utf-8"),
        ("C:\\Users\\ann\\p\\a.jpg,café\nC:\\Users\\ann\\p\\b.jpg,dog", "utf-8"),
        ("path label\np/a.jpg café\np/b.jpg   dog\n", "utf-8"),
        ("image,café,dog\np/a.jpg,1.0,0.0\np/b.jpg,0.0,1.0", "utf-8"),
        ("choice,id,image\ncafé,1,/data/upload/1/a.jpg\ndog,2,/data/upload/1/b.jpg", "utf-8"),
        (
            "choice,image\ncafé,/data/local-files/?d=p/a.jpg\ndog,/data/local-files/?d=p%2Fb.jpg",
            "utf-8",
        ),
    ],
)
def test_manifests_as_people_save_them(text, encoding):
    touch(*BOTH)
    Path("data/list.csv").write_bytes(text.encode(encoding))
    assert found("data/list.csv") == BOTH


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("split", "Train", "test"),
        ("set", "train", "val"),
        ("Subset", "training", "validation"),
        ("data set", "train", "valid"),
        ("use", "TRAIN", "TEST"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
    ],
)
def test_a_split_column_keeps_test_photos_out(header, train, test):
    write("list.csv", f"path,breed,{header}", f"a.jpg,cat,{train}", f"b.jpg,dog,{test}")
    assert found("list.csv") == {"a.jpg": "cat"}
    assert found("list.csv", "test") == {"b.jpg": "dog"}


def test_a_set_may_be_something_else_and_a_test_split_may_have_no_labels():
    write("list.csv", "path,label,set", "a.jpg,train,Castle", "b.jpg,test,City")
    assert classes("list.csv") == ["test", "train"] and read("list.csv").split is None
    write("list.csv", "path,label,split", "a.jpg,cat,train", "b.jpg,,test", "c.jpg,cat,val")
    assert found("list.csv", "test") == {"c.jpg": "cat"}
    assert read("list.csv").split == "train; kept out: test, val"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.jpg,cat\nb.jpg,", "line 3: the label is missing"),
        ("path,label\na.jpg,cat\n,dog", "line 3: the path is missing"),
        ("path,label\na.jpg,milk, whole", "line 2: more cells"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "never closed"),
        ("a.jpg,cat,indoors", "cannot tell which column"),
        ("a.jpg 0 1", "cannot tell which column"),
        ("a.jpg\nb.jpg", "no label column"),
        ("path,split\na.jpg,train\nb.jpg,test", "no label column"),
        ("a.jpg,train\nb.jpg,test", "no label column"),
        ("id,path\n1,a.jpg\n2,b.jpg", "no label column"),
        ("path,label,set\na.jpg,cat,train\nb.jpg,cat,tset", "line 3: the split must be"),
        ("a.jpg,cat\nb.jpg,#N/A", "line 2: .* spreadsheet's error, #N/A"),
        ("a.jpg,#DIV/0!", "spreadsheet's error"),
        ("a.jpg,1\nb.jpg,2\nc.jpg,nan", "line 3: the label is missing"),
        ("a.jpg,4.00638E+12", "rounded"),
        ("a.jpg,007\nb.jpg,7", "007 and 7"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,1,1", r"line 3: several classes \(cat, dog\)"),
        ('image,choice\na.jpg,"{""choices"":[""cat"",""dog""]}"', "several classes"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,#N/A,1", "line 3: .* 0 or 1, not '#N/A'"),
        ("", "lists no photos"),
    ],
)
def test_ambiguous_manifests_name_the_cause(text, message):
    Path("list.csv").write_text(text)
    with pytest.raises(SrilError, match=message):
        found("list.csv")


@pytest.mark.parametrize(
    ("labels", "known", "names"),
    [
        ("1 1.0 2.00", "", "1 2"),
        ("1.0 1.5", "", "1.0 1.5"),
        ("1.0 cat", "1", "1 cat"),
        ("1.0 2.0", "1.0 2.0", "1.0 2.0"),
        ("007 010", "", "007 010"),
        ("#1 None nan", "", "#1 None nan"),
    ],
)
def test_a_number_is_one_class_however_it_is_spelled(labels, known, names):
    write("list.csv", *(f"{n}.jpg,{label}" for n, label in enumerate(labels.split())))
    assert classes("list.csv", known=known.split()) == names.split()


@pytest.mark.parametrize("header", ["path,label", "Bild,Art", ""])
def test_first_rows_of_an_unknown_type_are_kept_for_decoding_to_name(header):
    write("list.csv", header, "a.CR2,rivet", "b,nut", "c.jpg,nut")
    assert found("list.csv") == {"a.CR2": "rivet", "b": "nut", "c.jpg": "nut"}


def save_names(names, encoding):
    rows = [f"photos/IMG_{n:04}.jpg;{name}" for n, name in enumerate(names.split(",") * 9)]
    Path("list.csv").write_bytes("\r\n".join(["path;label", *rows]).encode(encoding))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize(
    "names", ["Käse,Äpfel", "crème brûlée,pâté", "jamón,limón", "Mjölk,Smør", "Nestlé,nut"]
)
def test_western_names(names, encoding, capsys):
    save_names(names, encoding)
    assert classes("list.csv") == names.split(",")
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        ("Молоко,Хлеб", "cp1251"),
        ("Чай,milk", "cp1251"),
        ("牛奶,面包", "gbk"),
        ("猫,狗", "gbk"),
        ("りんご,みかん", "shift_jis"),
        ("猫,犬", "shift_jis"),
        ("우유,빵", "cp949"),
    ],
)
def test_other_legacy_encodings_are_refused(names, encoding):
    save_names(names, encoding)
    with pytest.raises(SrilError, match=r"encoding.*save it as CSV UTF-8"):
        found("list.csv")


def test_a_missing_photo_is_not_replaced_by_a_namesake():
    touch("test/0.jpg", "test/1.jpg")
    write("train.csv", "0.jpg,cat", "1.jpg,dog")
    assert found("train.csv") == {"0.jpg": "cat", "1.jpg": "dog"}
    touch("train/0.jpg")
    assert found("train.csv") == {"train/0.jpg": "cat", "1.jpg": "dog"}
    touch("train/1.jpg")
    Path("train.csv").rename("list.csv")
    with pytest.raises(SrilError, match=r"0\.jpg may be test.0\.jpg or train.0\.jpg"):
        found("list.csv")


def test_bare_names_may_be_spread_over_folders():
    touch("part_1/a.jpg", "part_2/b b.jpg")
    write("list.txt", "a.jpg Oat milk", "b b.jpg milk, whole")
    assert found("list.txt") == {"part_1/a.jpg": "Oat milk", "part_2/b b.jpg": "milk, whole"}


def test_a_workbook_is_read_as_it_is_shown():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Photos")
    for row in (["Stock"], [], ["Photo", "Class"], ["a.jpg", 1.0], ["b.jpg", "1"], ["c.jpg", 7]):
        sheet.append(row)
    sheet["B6"].number_format = "000"
    book.save("list.xlsx")
    assert found("list.xlsx") == {"a.jpg": "1", "b.jpg": "1", "c.jpg": "007"}
    sheet.append(["d.jpg", "#N/A"])
    book.save("list.xlsx")
    with pytest.raises(SrilError, match=r"line 7: .*#N/A"):
        found("list.xlsx")
    book.active.append(["e.jpg", "cat"])
    book.save("list.xlsx")
    with pytest.raises(SrilError, match="several sheets"):
        found("list.xlsx")
    Path("list.xlsx").write_bytes(Path("list.xlsx").read_bytes()[:300])
    with pytest.raises(SrilError, match="damaged"):
        found("list.xlsx")


def test_too_many_rows_are_refused_before_any_is_parsed(monkeypatch):
    monkeypatch.setattr(folders, "MOST_PHOTOS", 20)
    monkeypatch.setattr(manifest.rows, "_delimited_rows", None)
    write("list.csv", *["a.jpg,cat"] * 2000)
    with pytest.raises(SrilError, match="more than 20 photos"):
        found("list.csv")


def test_many_wrong_paths_give_the_cause_and_a_few_examples(command):
    write("list.csv", *(f"gone/{n}.jpg,{n % 2}" for n in range(500)))
    code, _, error = command("learn", "shop", "list.csv", "--backbone", "resnet8")
    assert code == 1 and "gone/0.jpg does not exist" in error.replace("\\", "/")
    assert "497 more" in error and len(error.splitlines()) < 8
