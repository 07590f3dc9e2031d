"""Lexicons and passages, as people save them."""

import json

import numpy as np
import openpyxl
import pytest

from vlp_jax.cli import main
from vlp_jax.data.formats.fields import UnusableRowError
from vlp_jax.data.idioms.idiom import BLANK
from vlp_jax.data.idioms.inventory import read_inventory
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.idioms.reading import find_context, read_passages, read_uses
from vlp_jax.errors import UserError

CALO = [
    ["词语", "词性种类", "情感分类", "强度", "极性", "辅助情感分类", "强度", "极性"],
    ["怒发冲冠", "idiom", "NA", "9", "2", "", "", ""],
    ["心花怒放", "idiom", "PA ", "7", "1", "PB", "3", "2"],
    ["怒发冲冠", "idiom", "NN", "5", "0", "", "", ""],
    ["大吃一惊", "idiom", "PC", "5", "0", "", "", ""],
]
LABELS = {"怒发冲冠": (7, 2), "心花怒放": (0, 1), "大吃一惊": (20, 0)}


def table(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def labels_in(path):
    return {idiom.text: tuple(idiom.labels.values()) for idiom in read_inventory(path).idioms}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize(("separator", "end"), [("\t", "\n"), (",", "\r\n"), (";", "\n\n")])
def test_calo_reads_alike_in_every_form_and_na_is_anger(tmp_path, encoding, separator, end):
    (tmp_path / "calo.csv").write_bytes(table([["情感词汇本体"], *CALO], separator, end).encode(encoding))
    assert labels_in(tmp_path / "calo.csv") == LABELS


def test_a_workbook_with_numbers_reads_alike_and_its_faults_name_the_row(tmp_path):
    book = openpyxl.Workbook()
    for row in CALO:
        book.active.append([float(cell) if cell.isdigit() else cell or None for cell in row])
    book.save(tmp_path / "calo.xlsx")
    assert labels_in(tmp_path / "calo.xlsx") == LABELS
    book.active["C3"] = "XY"
    book.save(tmp_path / "calo.xlsx")
    with pytest.raises(UserError, match=r"calo.xlsx, row 3: 心花怒放 has the emotion 'XY', which is none of PA, PE"):
        labels_in(tmp_path / "calo.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("idiom,sentiment\nsee red,negative\n\nall ears,happy\n", "line 4: all ears has the sentiment 'happy'"),
        ("idiom,sentiment\nsee red,0\n", "line 2: see red has the sentiment '0', which is none of neutral"),
        ("idiom,sentiment\nsee red,both\n", "line 2: see red has the sentiment 'both'"),
        ("idiom,sentiment\n,negative\n", "line 2: the idiom is missing"),
        ("idiom,sentiment\nsee red,\n", "has no idiom with a label"),
        (f"idiom,sentiment\n{'a' * 201},negative\n", "line 2: the idiom has 201 characters"),
        ("idiom,label,split\nsee red,negative,train\nSee Red,negative,test\n", "puts See Red in both test and train"),
        ("idiom,label,split\nsee red,negative,train\nall ears,positive,\n", "gives no split to all ears"),
    ],
)
def test_a_fault_names_its_place_and_leaves_nothing(tmp_path, capsys, text, message):
    (tmp_path / "mine.csv").write_text(text)
    assert main(["prepare", str(tmp_path / "mine.csv"), "--out", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert "mine.csv" in error and message in error and not (tmp_path / "out").exists()


def test_a_stray_label_among_thousands_is_named_and_left_out(tmp_path, messages):
    rows = [["idiom", "sentiment"], *([f"idiom {n}", "odd" if n == 7 else "neutral"] for n in range(1000))]
    (tmp_path / "many.csv").write_text(table(rows))
    assert [text for text, labels in labels_in(tmp_path / "many.csv").items() if not labels] == ["idiom 7"]
    assert "many.csv, line 9: idiom 7 has the sentiment 'odd'" in messages.text


def test_splits_are_by_idiom_seeded_and_the_same_with_passages(tmp_path):
    idioms = [f"paint {n} towns" for n in range(40)]
    (tmp_path / "slide.tsv").write_text(table([["Idiom", "Maj. Label"], *([i, "neutral"] for i in idioms)], "\t"))
    used = [{"idiom": idiom, "sentence": f"We {idiom} red."} for idiom in [*idioms[:30], *idioms[:5], "see red"]]
    (tmp_path / "uses.jsonl").write_text("\n".join(map(json.dumps, used)).replace("We see red", "We See Red"))

    def splits(name, *options):
        assert main(["prepare", str(tmp_path / "slide.tsv"), "--out", str(tmp_path / name), *options]) == 0
        data = open_idioms(str(tmp_path / name))
        return {split: [idiom.text for idiom in data.members(split)] for split in data.splits}

    plain = splits("plain")
    assert sorted(text for texts in plain.values() for text in texts) == sorted(idioms)
    assert [len(plain[split]) for split in ("train", "val", "test")] == [32, 4, 4]
    assert splits("other", "--seed", "1") != plain
    assert splits("used", "--contexts", str(tmp_path / "uses.jsonl")) == plain | {"train": [*plain["train"], "see red"]}


def test_each_blank_of_a_chid_line_is_a_use_whether_it_is_json_or_a_literal(tmp_path):
    line = {"content": f"他{BLANK}了{BLANK}。", "groundTruth": ["怒发冲冠", "大吃一惊"]}
    (tmp_path / "chid.txt").write_bytes(f"{line}\r\n{json.dumps(line)}\r\n".encode("gbk"))
    found = [context for _, context in read_passages([tmp_path / "chid.txt"], None)[0]]
    assert [context.key for context in found] == [f"#idiom{number:06d}#" for number in (0, 1, 20, 21)]
    assert [context[1:] for context in found] == [
        ("他", "怒发冲冠", f"了{BLANK}。"),
        (f"他{BLANK}了", "大吃一惊", "。"),
    ] * 2


def test_an_idiom_is_found_however_its_place_is_given():
    rng = np.random.default_rng(0)
    for _ in range(200):
        left, right = (
            rng.choice(["we", "oversee", "reddish", "(", "a.*", "好"], rng.integers(4)).tolist() for _ in "lr"
        )
        text = " ".join([*left, "see red", *right])
        ways = [(text, None), (text, [len(left), len(left) + 2]), (text.replace("see red", BLANK), None)]
        for context in (
            find_context("see red", given, "here", span) for given, span in ways if "oversee red" not in text
        ):
            assert (context.left.split(), context.span, "".join(context[1:])) == (left, "see red", text)
    with pytest.raises(UnusableRowError, match="'see red' is not in 'oversee reddish'"):
        find_context("see red", "oversee reddish", "here")


@pytest.mark.parametrize(
    "text", ["see red\n\nby, and large\n", 'Idiom\nsee red\n"by, and large"\n', '["see red", "by, and large"]']
)
def test_a_list_of_idioms_needs_no_header(tmp_path, text):
    (tmp_path / "list.txt").write_text(text, encoding="utf-16")
    assert [name for name, _ in read_uses(tmp_path / "list.txt")] == ["see red", "by, and large"]


def test_a_list_keeps_entries_that_could_be_a_header_and_a_table_needs_one(tmp_path, messages):
    (tmp_path / "list.txt").write_text("word, to the wise\nsee red\nphrase\nall ears\n")
    assert [name for name, _ in read_uses(tmp_path / "list.txt")] == [
        "word, to the wise",
        "see red",
        "phrase",
        "all ears",
    ]
    (tmp_path / "uses.csv").write_text("see red,He saw red\n")
    with pytest.raises(UserError, match="line 1 has several columns"):
        read_uses(tmp_path / "uses.csv")
    (tmp_path / "uses.csv").write_text("idiom,sentence\nsee red,He saw red\nface-to-face,We met face to face\n")
    assert [use[1:] for _, use in read_uses(tmp_path / "uses.csv")] == [
        ("", "see red", ""),
        ("We met ", "face to face", ""),
    ]
    assert "uses.csv, line 2: 'see red' is not in" in messages.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("export.csv", f"content,groundTruth\nIt made me {BLANK},['see red']\n"),
        ("by-idiom.json", '{"see red": ["It made me see red"]}'),
    ],
)
def test_further_layouts_of_passages(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    ((idiom, context),) = read_passages([tmp_path / name], None)[0]
    assert (idiom, context[1:]) == ("see red", ("It made me ", "see red", ""))


def test_gbk_that_begins_like_utf_8_and_traditional_labels(tmp_path):
    (tmp_path / "mine.csv").write_bytes("idiom,sentiment\n庸庸碌碌,negative\n器宇不凡,褒義\n".encode("gbk"))
    assert labels_in(tmp_path / "mine.csv") == {"庸庸碌碌": (2,), "器宇不凡": (1,)}


def test_a_folder_with_only_the_originals_file_names_keeps_every_idiom_and_its_split(tmp_path):
    (tmp_path / "calo.tsv").write_text(table(CALO, "\t"), encoding="utf-8")
    (tmp_path / "idiomList.txt").write_text("['心花怒放']", encoding="utf-8")
    assert labels_in(tmp_path) == LABELS
    (tmp_path / "idiomLexicon.tsv").write_text("Idiom\tMaj. Label\tsplit\nsee red\tnegative\ttest\n")
    assert [idiom.split for idiom in read_inventory(tmp_path).idioms] == ["test"]


def test_english_idioms_with_emotions_are_still_english(tmp_path):
    (tmp_path / "mine.csv").write_text(
        "idiom,sentiment,emotion\none's all,negative,anger\nOne\u2019s All,negative,NA\n", "utf-8"
    )
    assert labels_in(tmp_path / "mine.csv") == {"one's all": (7, 2)}
    (tmp_path / "mine.csv").write_text("idiom,sentiment,emotion\nsee red,0,anger\n")
    with pytest.raises(UserError, match="has the sentiment '0'"):
        labels_in(tmp_path / "mine.csv")
    (tmp_path / "mine.csv").write_text("idiom,sentiment,emotion\nsee red,negative,\n")
    assert read_inventory(tmp_path / "mine.csv").project == "slide"
