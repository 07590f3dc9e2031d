"""Every reader of a file that people write, over the ways in which they save it."""

import base64
import csv
import dataclasses
import datetime
import io
import json
import os
import re
import shutil
import unicodedata
from collections.abc import Callable
from pathlib import Path

import openpyxl
import pytest

from vlp_jax import cli, files
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.clips.reading import read_clip_rows
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.formats import opening
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.formats.reading import read_sentences, read_texts
from vlp_jax.data.idioms.inventory import read_inventory
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.idioms.reading import read_passages, read_uses
from vlp_jax.data.oscar_files.tables import read_image_keys
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.reading import read_posts
from vlp_jax.data.tokenizers.byte_pairs import learn_byte_pairs, read_raw_vocabulary
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.data.uniter_db.finding import find_uniter_stores
from vlp_jax.errors import UserError
from vlp_jax.prepare.options import SplitSettings
from vlp_jax.prepare.plan import draw_entries
from vlp_jax.recipes.lightningdot.tasks import read_generated
from vlp_jax.train.config import read_config
from vlp_jax.train.workdir.ownership import require_usable
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.sources import file_finder

GOLDEN = Path(__file__).parents[2] / "golden"
CASED = WordPiece(("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "A", "café", "dog"), lowercase=False)


def kind_of(path):
    """As `prepare` tells it."""
    return opening.detect_kind(opening.open_source(path))


def above(path, name):
    return next(folder / name for folder in path.parents if (folder / name).exists())


def captions(path):
    found = read_captions(opening.open_source(path))
    return kind_of(path), [(e.name, found.images.has(e.name), e.split, [*e.captions.values()]) for e in found.entries]


def posts(path):
    return kind_of(path), [dataclasses.replace(post, text=None) for post in read_posts(path)]


def clips(path):
    rows = read_clip_rows(opening.open_source(path), None)
    return kind_of(path), [(row.video, row.text.split(), row.start, row.end) for row in rows]


def lexicon(path):
    return kind_of(path), read_inventory(path).idioms


def passages(path):
    return read_passages([path], None)[0]


def uses(path):
    return [(name, context[1:]) for name, context in read_uses(path)]


def annotations(path):
    found = read_inventory(path.parent)
    return found.idioms, found.spellings


def mvsa(path):
    return list(open_posts(str(above(path, "info.json"))).split("train"))


def oscar(path):
    pairs = open_corpus(str(path.parent)).pairs("train", CASED, 4)
    images = [(name, pairs.tags(n).tolist()) for n, name in enumerate(pairs.image_names())]
    return images, [(image, pairs.pieces(n).tolist()) for n, image in enumerate(pairs.caption_images.tolist())]


def stores(path):
    split = find_uniter_stores(str(above(path, "stores.json"))).splits["train"]
    (text,), (images,) = split.texts, split.images
    return text.index["digest"].item(), text.tokenizer_name, images.region_counts(text.index["image_names"]).tolist()


def pickled_clips(path):
    return open_clips(str(above(path, "log.json").parent), "rgb").split("train").fingerprint


def byte_pairs(path):
    listed = read_raw_vocabulary(file_finder(str(path)))
    return listed.vocab(), listed.pairs()


def vocabulary(path):
    return dataclasses.astuple(load_tokenizer(str(path.parent)))


def generated(path):
    return read_generated(path, ["café.jpg", "7"], CASED, 9).ids.tolist()


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def indented(value):
    return json.dumps(value, ensure_ascii=False, indent=1) + "\n"


PHOTOS = {"café.jpg": "", "007.jpg": "", "8.jpg": ""}
FEATURES = f"1\t{base64.b64encode(bytes(32)).decode()}"
OSCAR = {
    "train.yaml": "feature: été.tsv\nlabel: labels.tsv\ncaption: captions.json\n",
    "été.tsv": f"7\t{FEATURES}\n8\t{FEATURES}\n",
    "été.lineidx": "0\n49\n",
    "labels.tsv": '7\t[{"class": "café"}]\n8\t[{"class": "dog"}]\n',
    "captions.json": indented([{"image_id": 8, "caption": "A café"}, {"image_id": 7, "caption": "A dog"}]),
}
MVSA = {
    "info.json": indented(
        {"text_dir": "été/.", "senti_dir": "senti.json", "ANP_dir": "anp.json", "aspect_span_path": "spans.json"}
    ),
    "été/1.txt": "Nice café here\n",
    "senti.json": indented({"1": 2}),
    "anp.json": indented({"images": [{"bi-concepts": {"nice_café": 0.5}}]}),
    "spans.json": indented({"1": {"aspect_spans": [[1, 1]]}}),
}
SLIDE = {
    "idiomLexicon.tsv": "Idiom\tMaj. Label\ndéjà vu\tneutral\nsee red\tnegative\n",
    "idioms_580.csv": "id,idiom\n1,all ears\n2,à la mode\n",
    "idioms_dataset_2432": "1\nen détail\na gloss",
    "idiom_span_mapping.json": indented({"Déjà-vu": "déjà vu"}),
    "train.json": indented(["déjà vu", "see red"]),
}
STORES = {"stores.json": indented({"splits": {"train": {"text": "txt.db", "images": "img/flickr30k"}}, "min_bb": 3})}
PAIRS = {"vocab.json": indented({piece: n for n, piece in enumerate([*"abcdefghijk", "ab"])})}
PAIRS |= {"merges.txt": "#version: 0.2\na b\n"}
PIECES = {"vocab.txt": "".join(f"{piece}\n" for piece in CASED.vocab)}
PIECES |= {"tokenizer_config.json": indented({"do_lower_case": False})}
COCO = {
    "images": [{"id": 1, "file_name": "café.jpg"}, {"id": 2, "file_name": "007.jpg"}],
    "annotations": [{"image_id": 2, "caption": "A dog, fast"}, {"image_id": 1, "caption": "A café"}],
}
SPAN = {"from": 1, "to": 2, "term": ["café"], "polarity": "POS"}
CUES = "1\n00:00:01,500 --> 00:00:04,000\nA café\n\n2\n00:00:05,000 --> 00:00:06,000\nA dog\n"


@dataclasses.dataclass
class Reader:
    read: Callable
    file: str
    scene: dict
    table: bool = False
    golden: str = ""

    def stage(self, folder, content=None, file=None):
        """Lays out the clean files, with `content` for that of this reader."""
        if self.golden:
            shutil.copytree(GOLDEN / self.golden, folder, copy_function=shutil.copyfile)
        for name, text in self.scene.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        path = (folder / self.file).rename(folder / (file or self.file))
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path


def alone(read, file, text, beside=()):
    return Reader(read, file, {file: text, **dict(beside)}, table=file.endswith((".csv", ".tsv")))


READERS = {
    "captions": alone(
        captions, "c.csv", 'image,caption,split\ncafé.jpg,"A café, by night",val\n7,A dog,train\n', PHOTOS
    ),
    "captions, as Flickr's": alone(captions, "c.txt", "café.jpg#0\tA café\n007.jpg#0\tA dog\n", PHOTOS),
    "captions, as COCO's": alone(captions, "c.json", indented(COCO), PHOTOS),
    "captions in JSON Lines": alone(
        captions, "c.jsonl", lines({"image": 7, "caption": "A café"}, {"image": 8, "caption": "A dog"}), PHOTOS
    ),
    "posts": alone(posts, "p.csv", 'id,text,sentiment,aspects\n7,"Nice café, really",positive,"[""café""]"\n'),
    "posts in JSON": alone(posts, "p.json", indented([{"id": 7, "words": ["Nice", "café"], "aspects": [SPAN]}])),
    "clips": alone(clips, "v.csv", 'video,start,end,caption\na.mp4,1.5,4,"A café, by night"\na.mp4,5,6,A dog\n'),
    "subtitles": alone(clips, "été.srt", CUES, {unicodedata.normalize("NFD", "été.mp4"): ""}),
    "transcript": alone(
        clips, "a.json", indented({"segments": [{"start": 1.5, "end": 4, "text": "A café"}]}), {"a.mp4": ""}
    ),
    "log of clips": Reader(pickled_clips, "log.json", {}, golden="clip4mc/data"),
    "sizes of a clip": Reader(pickled_clips, "clip_0/size.json", {}, golden="clip4mc/data"),
    "lexicon": alone(lexicon, "l.tsv", "Idiom\tMaj. Label\ndéjà vu\tneutral\nby, and large\tpositive\n"),
    "passages": alone(passages, "p.csv", 'idiom,sentence\ndéjà vu,"It was déjà vu, again"\n'),
    "passages, as ChID's": alone(passages, "p.jsonl", lines({"content": "A #idiom# café", "groundTruth": ["déjà vu"]})),
    "passages, as EPIE's": alone(
        passages, "p.jsonl", lines({"idiom": "see red", "sentence": "The café saw red", "span": [2, 4]})
    ),
    "idioms to judge": alone(uses, "i.txt", "déjà vu\nby, and large\n"),
    **{f"affection's {name}": Reader(annotations, name, SLIDE, table=name.endswith("sv")) for name in SLIDE},
    "sentences": alone(read_sentences, "s.txt", "A café, by night\nText, and a dog\n"),
    "sentences in a table": alone(read_sentences, "s.csv", 'id,text\n1,"A café, by night"\n2,A dog\n'),
    "sentences in JSON": alone(read_sentences, "s.json", indented(["A café", "A dog"])),
    "generated captions": alone(generated, "g.json", indented({"café.jpg": ["A café"], "007": "A dog"})),
    **{f"MVSA's {name}": Reader(mvsa, name, MVSA) for name in MVSA},
    **{f"Oscar's {name}": Reader(oscar, name, OSCAR) for name in OSCAR},
    "Oscar's image keys": alone(read_image_keys, "keys.txt", "7\ncafé\n"),
    **{
        f"LMDB's {name}": Reader(stores, name, STORES, golden="uniter/data")
        for name in (
            "stores.json",
            "img/flickr30k/nbb_th0.2_max7_min3.json",
            *(f"txt.db/{name}.json" for name in ("id2len", "txt2img", "img2txts", "meta")),
        )
    },
    **{name: Reader(vocabulary, name, PIECES) for name in PIECES},
    **{name: Reader(byte_pairs, name, PAIRS) for name in PAIRS},
    "model config": alone(
        files.read_options, "config.json", indented({"name": "café", "text_config": {"heads": 3, "tied": False}})
    ),
    "our config": alone(
        lambda path: read_config(str(path), {}), "mine.py", 'def get_config():\n    return {"init": "café"}\n'
    ),
}


def composed(value):
    return unicodedata.normalize("NFC", repr(value))


def rows_of(text):
    return list(csv.reader(io.StringIO(text), delimiter="\t" if "\t" in text else ","))


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([float(cell) if re.fullmatch(r"[\d.]+", str(cell)) else cell for cell in row])
    book.save(data := io.BytesIO())
    return data.getvalue()


ANY_TEXT = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank end": lambda text: text + "\n \n",
    "no end": lambda text: text.rstrip("\n"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}
JSON = {
    "numbers as text": lambda text: re.sub(r"(?<=[ \[])(\d[\d.]*|false)(?=[,\n}\]])", r'"\1"', text),
    "numbers with a point": lambda text: re.sub(r"(?<=[ \[])(\d+)(?=[,\n}\]])", r"\1.0", text),
}
TABLES = {
    "semicolons": lambda rows: table([[re.sub(r"(?<=\d)\.(?=\d)", ",", c) for c in row] for row in rows], ";"),
    "header case": lambda rows: table([[f" {cell.upper()} " for cell in rows[0]], *rows[1:]]),
    "title and empty rows": lambda rows: table([["Our data, 2024"], [], rows[0], [""] * 3, *rows[1:], []]),
    "quoted line breaks": lambda rows: table([cell.replace(", ", ",\n") for cell in row] for row in rows),
    "a note beside it": lambda rows: table([[*rows[0], ""], *([*row, "checked"] for row in rows[1:])]),
    "ids with a point": lambda rows: table([f"{cell}.0" if cell.isdigit() else cell for cell in row] for row in rows),
    "workbook": lambda rows: workbook(Data=rows),
    "later sheet": lambda rows: workbook(Notes=[["About"], ["Made by us", "2024"]], Data=[["Title"], [], *rows]),
}
LENIENT = "captions|posts|clips|subtitles|transcript|lexicon|passages|idioms|sentences|affection(?!.*mapping)|.*1.txt"
REFUSED = [  # The readers, the variant, and the cause that is named. All else gives the clean file's result.
    ("our config", "utf-16|windows-1252", "(?i)utf-8"),
    ("Oscar's .*tsv", "utf-16|windows-1252", "as UTF-8"),
    ("Oscar's .*tsv", "cr", "end in CR alone"),
    (f"(?!{LENIENT})", "windows-1252", r"line \d+: this is not Unicode text. Save the file as UTF-8"),
    ("LMDB's .*(nbb|id2len)", "numbers as text", "not a whole number"),
    ("LMDB's .*meta", "numbers as text|numbers with a point", '"CLS" must be the id'),
    ("vocab.json", "numbers with a point", "ids do not count up from 0"),
]


def variants(reader, text):
    found = {name: change(text) for name, change in (ANY_TEXT | (JSON if ".json" in reader.file else {})).items()}
    found |= {name: change(rows_of(text)) for name, change in TABLES.items() if reader.table}
    return {name: content for name, content in found.items() if content not in (text, text.encode())}


@pytest.mark.parametrize("name", READERS)
def test_a_file_as_people_save_it_gives_the_clean_result_or_names_the_cause(tmp_path, name):
    reader = READERS[name]
    clean = reader.stage(tmp_path / "clean")
    expected = composed(reader.read(clean))
    for variant, content in variants(reader, clean.read_text("utf-8")).items():
        path = reader.stage(tmp_path / f"{variant} [données 数据] (2)", content)
        causes = [cause for who, what, cause in REFUSED if re.match(who, name) and re.fullmatch(what, variant)]
        if causes:
            with pytest.raises(UserError, match=causes[0]) as refusal:
                reader.read(path)
            assert path.name in str(refusal.value), variant
        else:
            assert composed(reader.read(path)) == expected, variant


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("captions", "image,caption\n7,A dog\n007.JPG,A pet\n", ("captions", [("7", True, None, ["A dog", "A pet"])])),
        ("sentences", "image,caption\na.jpg,A dog\n", ["A dog"]),
        ("sentences", "a.jpg#0\tA dog\n", ["A dog"]),
        ("sentences in a table", 'A dog\n"A ""big"", red dog"\n', ["A dog", 'A "big", red dog']),
        ("sentences in a table", "Caption\nA dog, fast\n", ["A dog, fast"]),
        ("sentences in a table", "Prompt\nA dog\n", ["A dog"]),
        ("clips", "video,start,end,text\na.mp4,1.5e+00,1.25E+01,Hi\n", ("clips", [("a.mp4", ["Hi"], 1.5, 12.5)])),
        ("sentences in JSON", indented(COCO), ["A dog, fast", "A café"]),
        (
            "clips",
            workbook(S=[["video", "start", "end", "text"], ["a.mp4", 3, datetime.time(0, 1, 15), "Hi"]]),
            ("clips", [("a.mp4", ["Hi"], 3.0, 75.0)]),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_other_forms_give_what_was_meant(tmp_path, name, content, expected):
    assert READERS[name].read(READERS[name].stage(tmp_path / "it", content)) == expected


def test_keys_of_paths_have_any_case_and_either_slash(tmp_path):
    for name, text in (
        ("MVSA's info.json", MVSA["info.json"].replace("senti_dir", "Senti_Dir").replace("/.", "\\\\.")),
        ("Oscar's train.yaml", OSCAR["train.yaml"].replace("caption: ", "Caption: .\\")),
    ):
        reader = READERS[name]
        assert reader.read(reader.stage(tmp_path / name, text)) == reader.read(reader.stage(tmp_path / name / "clean"))


def test_a_quotation_mark_in_a_tsv_of_posts_swallows_no_row(tmp_path):
    (tmp_path / "p.tsv").write_text('text\tsentiment\n"Hi\tpositive\nthere"\tneutral\n')
    assert [(post.text, post.sentiment) for post in read_posts(tmp_path / "p.tsv")] == [('"Hi', 2), ('there"', 1)]


def test_texts_in_a_table_are_numbered_by_their_rows(tmp_path):
    (tmp_path / "t.csv").write_text("id,tweet,note,note\n7,Hi,,a\n8,,,b\n9,Bye,,c\n")
    assert read_texts(tmp_path / "t.csv") == {1: "Hi", 3: "Bye"}


def test_one_workbook_holds_a_lexicon_and_its_passages_on_any_sheets(tmp_path):
    sheets = {
        "About": [["Idiom", "what it means"]],
        "Uses": [["idiom", "sentence"], ["see red", "I see red now"]],
        "Labels": [["idiom", "sentiment"], ["see red", "negative"]],
    }
    (path := tmp_path / "l.xlsx").write_bytes(workbook(**sheets))
    assert cli.main(["prepare", str(path), "--contexts", str(path), "--out", str(tmp_path / "out")]) == 0
    idioms = open_idioms(str(tmp_path / "out"), "", None)
    assert [(idiom.text, idiom.labels) for idiom in idioms.members("train")] == [("see red", {"sentiment": 2})]
    assert list(idioms.texts("train")) == ["I  see red  now"]


@pytest.mark.parametrize("name", ["données 数据 (2)", os.fsdecode(b"caf\xe9")], ids=["utf-8", "latin-1"])
def test_a_data_set_is_written_and_read_in_a_folder_of_any_name(tmp_path, name):
    path = READERS["lexicon"].stage(tmp_path / name)
    assert cli.main(["prepare", str(path), "--out", str(path.parent / name), "--val-fraction=0"]) == 0
    idioms = open_idioms(str(path.parent / name), "", None)
    assert {idiom.text for split in idioms.splits for idiom in idioms.members(split)} == {"déjà vu", "by, and large"}


def test_a_workdir_in_which_nothing_could_be_saved_is_refused_at_once(tmp_path):
    require_usable(tmp_path / "données 数据", ())
    with pytest.raises(UserError, match="is not UTF-8"):
        require_usable(tmp_path / os.fsdecode(b"caf\xe9"), ())


def test_a_workbook_keeps_offsets_and_times_as_they_were_typed(tmp_path):
    rows = [["text", "aspects"], ["a \n b c", '[{"from": 4, "to": 5}]']]
    (tmp_path / "p.xlsx").write_bytes(workbook(S=rows))
    assert read_posts(tmp_path / "p.xlsx")[0].aspects == ((1, 2, None),)
    book = openpyxl.Workbook()
    for row in (["video", "start", "end", "text"], ["a.mp4", 3, datetime.time(1, 15), "Hi"]):
        book.active.append(row)
    book.active["C2"].number_format = "h:mm"
    book.save(tmp_path / "v.xlsx")
    assert clips(tmp_path / "v.xlsx") == ("clips", [("a.mp4", ["Hi"], 3.0, 75.0)])


ROWS = [["image", "caption"], ["7", "A dog"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("captions", workbook(Old=ROWS, New=ROWS), "has rows on the sheets 'Old', 'New'"),
        ("captions", workbook(About=[["Ours"]], Data=[*ROWS, ["", "Hi"]]), "sheet 'Data', row 3: the image's name"),
        (
            "captions",
            "image,caption,split\n7,A dog,train\n007.jpg,A pet,test\n",
            "line 3: 7 is in the split train already",
        ),
        ("captions", "image,caption,\n7,A dog, fast,\n", "line 2: 3 cells"),
        ("captions", "image,caption,\n7,A dog, fast\n8,A pet\n", "line 2: 3 cells"),
        ("captions", '{"8.jpg": "A dog", "8.jpg": "A pet"}', '"8.jpg" is given twice'),
        ("clips", 'video,start_ms,end_ms,text\na.mp4,"1,500",4000,Hi\n', "start_ms is 1,500, which could be"),
        ("lexicon", f"idiom,sentiment\n{'好' * 49},neutral\n", "line 2: the idiom has 49 word pieces"),
        ("lexicon", "词语,极性,情感分类,极性\n心花怒放,,PA,1\n", "line 1: columns 2 and 4 are both called 极性"),
        ("sentences in a table", "A dog, fast\n", "line 1 has several columns"),
        ("affection's idioms_580.csv", "1,all ears\n", "has no column or key called idiom"),
        ("MVSA's senti.json", '{"1": 2, "1": 0}', '"1" is given twice'),
        ("tokenizer_config.json", '{"do_lower_case": "no"}', "do_lower_case is 'no'. Write true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_would_change_the_result_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        READERS[name].read(READERS[name].stage(tmp_path / "it", content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("posts", "text,sentiment\nHi,neutral\n#NAME?,neutral\n", "line 3: post 2: no words"),
        ("affection's idioms_dataset_2432", "\n1\nall ears\ngloss", "has 4 lines, and is read in threes"),
        ("MVSA's info.json", MVSA["info.json"].replace("senti_", "sentim_"), "Did you mean senti_dir?"),
        ("MVSA's été/1.txt", "Nice café".encode("cp1252"), "is read as cp1252"),
        ("Oscar's train.yaml", OSCAR["train.yaml"].replace("caption:", "captions:"), "Did you mean caption?"),
        ("vocab.txt", "\n" + PIECES["vocab.txt"], "line 1 is blank, and counts as a piece"),
        ("merges.txt", "", "lists no merges"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_could_change_the_result_is_warned_of(tmp_path, messages, name, content, message):
    READERS[name].read(READERS[name].stage(tmp_path / "it", content))
    assert message in messages.text


def test_a_file_in_the_working_folder_does_not_quietly_stand_in(tmp_path, monkeypatch, messages):
    reader = READERS["Oscar's labels.tsv"]
    monkeypatch.chdir(reader.stage(tmp_path / "other").parent)
    reader.read(reader.stage(tmp_path / "meant"))
    assert f"label is taken to be {tmp_path / 'other/labels.tsv'}, not {tmp_path / 'meant'}" in messages.text


def test_how_accents_are_encoded_changes_neither_pieces_nor_splits():
    pairs, results = learn_byte_pairs(["café"] * 3), []
    for word in (unicodedata.normalize(form, "café") for form in ("NFC", "NFD")):
        drawn = draw_entries([ImageEntry(f"{n} {word}", None, {}) for n in range(30)], SplitSettings())
        results.append((CASED.encoder()([word]), pairs.encode_words([word])[0].tolist(), composed(drawn)))
    assert results[0] == results[1] and results[0][0] == [[6]]
