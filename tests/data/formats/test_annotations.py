"""Captions in every format, encoding and line ending, and the faults of damaged files."""

import codecs
import contextlib
import csv
import io
import json
import random
import unicodedata

import pytest

from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.data.formats.reading import read_file
from vlp_jax.errors import UserError

ROWS = [
    ("my dog.jpg", "A dog runs, fast.", "train"),
    ("my dog.jpg", 'A "good" dog; café', "train"),
    ("cat.png", "Two cats", "val"),
]
EXPECTED = [("my dog.jpg", "train", [ROWS[0][1], ROWS[1][1]]), ("cat.png", "val", ["Two cats"])]
UNSPLIT = [(name, None, captions) for name, _, captions in EXPECTED]
HEADER = ("image", "caption", "split")
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def table(rows, delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return file.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


CSV = table([HEADER, *ROWS])
KARPATHY = {
    "images": [
        {"filename": name, "split": split, "sentences": [{"raw": text, "tokens": ["x"]} for text in captions]}
        for name, split, captions in EXPECTED
    ]
}
COCO = {
    "licenses": [],
    "images": [{"id": 7, "file_name": "my dog.jpg"}, {"id": "008", "file_name": "cat.png"}],
    "annotations": [
        {"id": 50 + number, "image_id": image_id, "caption": row[1]}
        for number, (image_id, row) in enumerate(zip(["7", 7.0, 8], ROWS, strict=True))
    ],
}
FORMATS = {
    "csv": (CSV, EXPECTED),
    "tsv": (table([HEADER, *ROWS], "\t"), EXPECTED),
    "semicolons": ("sep=;\n" + table([HEADER, *ROWS], ";", quoting=csv.QUOTE_ALL), EXPECTED),
    "title and gaps": (table([["Photos, 2024"], [], HEADER, ROWS[0], ["", "", ""], *ROWS[1:], []]), EXPECTED),
    "other names": (table([("", "File Name", "TEXT", "Set"), *[(0, *row) for row in ROWS]]), EXPECTED),
    "joined files": (table([HEADER, *ROWS[:2], HEADER, ROWS[2]]), EXPECTED),
    "line break": (CSV.replace("runs, fast", "runs,\nfast"), EXPECTED),
    "spaces": (CSV.replace('jpg,"', 'jpg , "').replace('",train', '" , train'), EXPECTED),
    "split synonyms": (CSV.replace("train", "Training", 1).replace("val", "DEV"), EXPECTED),
    "split given once": (CSV.replace("train", "", 1), EXPECTED),
    "no header": (table(ROWS, ";"), EXPECTED),
    "flickr8k": ("".join(f"{name}#{n}\t{text}\n" for n, (name, text, _) in enumerate(ROWS)), UNSPLIT),
    "flickr30k": ("image_name| comment_number| comment\n" + "".join(f"{n}| 0| {t}\n" for n, t, _ in ROWS), UNSPLIT),
    "caption columns": (table([("image", "caption_1", "caption_2"), *[(n, *c) for n, _, c in EXPECTED]]), UNSPLIT),
    "list in a cell": (table([HEADER, *[(n, repr(c), s) for n, s, c in EXPECTED]]), EXPECTED),
    "json lines": (lines(RECORDS), EXPECTED),
    "fenced json": (f"```json\n// exported\n{json.dumps(RECORDS, indent=1)}\n```\n", EXPECTED),
    "wrapped records": (json.dumps({"version": 1, "data": RECORDS}), EXPECTED),
    "map": (json.dumps({name: captions for name, _, captions in EXPECTED}), UNSPLIT),
    "karpathy": (json.dumps(KARPATHY, ensure_ascii=False), EXPECTED),
    "coco": (json.dumps(COCO, ensure_ascii=False, indent=1), UNSPLIT),
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, **columns):
        path = tmp_path / "captions.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_captions(read_file(path, Columns(**columns), encoding)).entries

    return read


def summary(entries):
    return [(entry.name, entry.split, list(entry.captions.values())) for entry in entries]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_alike_in_every_encoding_and_line_ending(read, name):
    text, expected = FORMATS[name]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            assert summary(read(text.replace("\n", ending).encode(encoding))) == expected, (encoding, ending)


def test_karpathy_folders_restval_and_ids(read):
    sentences = [{"raw": " A  dog\n", "sentid": 4}, {"tokens": ["a", "pet"], "sentid": 4}]
    image = {"filepath": "val2014", "filename": "a.jpg", "imgid": 0, "split": "restval", "sentences": sentences}
    (entry,) = read(json.dumps({"dataset": "coco", "images": [image]}))
    assert (entry.name, entry.split) == ("val2014/a.jpg", "train")
    assert entry.captions == {"4": "A dog", "val2014/a.jpg#1": "a pet"}


def test_coco_keeps_caption_ids_and_images_without_captions(read):
    entries = read(json.dumps(COCO | {"images": [*COCO["images"], {"id": 9, "file_name": "bare.jpg"}]}))
    assert [(entry.name, list(entry.captions)) for entry in entries] == [
        ("my dog.jpg", ["50", "51"]),
        ("cat.png", ["52"]),
        ("bare.jpg", []),
    ]


def test_one_json_line_with_a_list_of_captions(read):
    text = r'{"image_id": 3, "captions": ["A dog \ud83d", null, "A cafe\u0301\u0000"]}'
    assert summary(read(text)) == [("3", None, ["A dog", "A café"])]


def test_quotation_marks_in_an_unquoted_tsv_swallow_no_row(read):
    assert summary(read('a.jpg#0\t" Stop\nb.jpg#0\tA sign says go "\n')) == [
        ("a.jpg", None, ['" Stop']),
        ("b.jpg", None, ['A sign says go "']),
    ]


def test_columns_and_encoding_can_be_named(read):
    content = "图片,说明,text,组\n狗.jpg,一只狗在跑,no,test\n".encode("gbk")
    entries = read(content, "gbk", image="图片", caption="说明", split="组")
    assert summary(entries) == [("狗.jpg", "test", ["一只狗在跑"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("image,caption\n", "holds no captions"),
        ("just some words\n", "line 1: found no table"),
        ("image,legend\na.jpg,A dog\n", ": found no caption among 'image', 'legend'.*--caption-column"),
        ("url,caption\nx,A dog\n", ": found no image.*--image-column"),
        ("a.jpg,A dog,fast\n", "line 1: cannot tell which cell.*Add a header"),
        ("image,caption\na.jpg,A dog, fast\n", "line 2: 3 cells.*quotation marks"),
        ('image,caption\na.jpg,ok\nb.jpg,"A dog\nc.jpg,A cat\n', "line 3: a quoted cell does not end"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A cat"\n', "line 2: a quoted cell does not end"),
        ("image,caption\n,A dog\n", "line 2: the image's name is missing"),
        ("image,caption\na.jpg," + "x" * 10_001, "line 2: the caption has 10,001 characters"),
        (CSV + "cat.png,Pets,test\n", "line 5: cat.png is in the split test here, and in val"),
        (CSV + "new.png,Pets,\n", "line 5: it has no split"),
        (CSV + "new.png,Pets,../up\n", "line 5: '../up' cannot be a split's name"),
        (lines(RECORDS)[:-9], "line 3: not valid JSON at column"),
        (lines([*RECORDS, 5]), "line 4: the image's name is missing"),
        (lines([{"image": "a.jpg", "legend": "A dog"}] * 2), ": found no caption"),
        (lines([{"image": ["a.jpg"], "caption": "A dog"}] * 2), "line 1: expected text or a number"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps(COCO | {"images": COCO["images"][:1]}), "annotations entry 3: no image has the id 8"),
        (json.dumps(COCO | {"annotations": [{"image_id": 7, "bbox": []}]}), ": found no caption"),
        ("image,caption\na.jpg,Собака бежит\n".encode("cp1251"), "line 2: .*--encoding"),
        (codecs.BOM_UTF16_LE + b"a", "utf-16.*position 2"),
        ("image,caption\na.jpg,犬\n".encode() + "c.jpg,Café\n".encode("cp1252"), "line 3: this is not UTF-8, though"),
        (b"PK\x03\x04", "Excel workbook.*as CSV"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_fault_is_named_with_its_file_and_place(read, content, message):
    with pytest.raises(UserError, match=r"captions\.txt.*" + message):
        read(content)


def test_random_captions_survive_every_writer(read):
    rng = random.Random(0)
    for _ in range(150):
        rows = [
            (f"{rng.choice(['a b', 'é,', '犬'])}{n}.jpg", "w" + "".join(rng.choices("ab \n\t,;|\"'\\#[]{é犬😀", k=12)))
            for n in range(4)
        ]
        expected = [(name, None, [" ".join(text.split())]) for name, text in rows]
        assert summary(read(table([HEADER[:2], *rows], rng.choice(",;\t|")))) == expected
        assert summary(read(lines({"image": name, "caption": text} for name, text in rows))) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_with_random_damage_is_read_or_refused_clearly(read, name):
    rng = random.Random(name)
    for _ in range(100):
        content = bytearray(FORMATS[name][0].encode())
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 9, 999])] = rng.choices(b'",;\t\n\0[]{}:1\xff', k=rng.randrange(3))
        with contextlib.suppress(UserError):
            assert any(entry.captions for entry in read(bytes(content)))


def test_json_with_values_of_the_wrong_type_is_read_or_refused_clearly(read):
    rng = random.Random(0)

    def spoil(value):
        if rng.random() < 0.08:
            return rng.choice([None, True, 1.5, float("inf"), "", [], {}, [[1]], {"raw": {}}])
        if isinstance(value, dict):
            return {key: spoil(item) for key, item in value.items()}
        return [spoil(item) for item in value] if isinstance(value, list) else value

    for document in [KARPATHY, COCO, RECORDS] * 150:
        with contextlib.suppress(UserError):
            assert any(entry.captions for entry in read(json.dumps(spoil(document))))


def test_image_names_find_their_files_unless_they_fit_several(tmp_path):
    (tmp_path / "Mes photos").mkdir()
    accented = unicodedata.normalize("NFD", "Mes photos/été.JPG")
    for name in (accented, "000042.jpg", "twin.jpg", "twin.png"):
        (tmp_path / name).write_text(name, encoding="utf-8")
    folder = MediaFolder(tmp_path)
    for name, file in {"mes photos/été.jpg": accented, "42": "000042.jpg", "twin.png": "twin.png"}.items():
        assert folder.file(name).read_text(encoding="utf-8") == file
    assert not any(map(folder.has, ["twin", "43", "Mes photos", "twin.png/a", "x" * 5000, "https://example.org/a.jpg"]))


def test_the_images_folder_beside_the_file_is_the_default(tmp_path):
    (tmp_path / "images" / "pets").mkdir(parents=True)
    (tmp_path / "images" / "pets" / "a.jpg").touch()
    (tmp_path / "captions.csv").write_text("image,caption\n.\\pets\\a.jpg,A dog\n")
    annotations = read_captions(read_file(tmp_path / "captions.csv"))
    assert annotations.images.file(annotations.entries[0].name) == tmp_path.resolve() / "images" / "pets" / "a.jpg"
