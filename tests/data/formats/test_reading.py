"""Files are read rightly or refused: public data sets' layouts, unknown fields, bad rows, encodings and sizes."""

import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import vlp_jax
from vlp_jax import cli
from vlp_jax.data.clips.reading import read_clip_rows
from vlp_jax.data.formats import reading
from vlp_jax.data.formats.opening import open_source
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError

INPUTS = Path(__file__).parents[2] / "inputs"


@pytest.fixture(scope="module")
def media(tmp_path_factory, picture, write_video):
    folder = tmp_path_factory.mktemp("media")
    for name in ("images", "videos"):
        (folder / name).mkdir()
    for seed, name in enumerate("abc"):
        picture(seed).save(folder / "images" / f"{name}.jpg")
        write_video(folder / "videos" / f"{name}.mp4", np.full((110, 16, 16, 3), 60 * seed, np.uint8))
    return folder


@pytest.fixture
def preview(tmp_path, media):
    """Gives the dry run of a file that lies beside the folders images and videos."""
    for name in ("images", "videos"):
        (tmp_path / name).symlink_to(media / name)

    def run(content, name="source.txt", **options):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return vlp_jax.prepare(tmp_path / name, dry_run=True, verbose=False, **options)

    return run


def summary(found):
    """Each row's name and text, with its times or aspects, in a fixed order."""
    rows = []
    for row in found["rows"]:
        times = [row["start"], row["end"]] if "start" in row else []
        aspects = [f"{one['term']}={one['polarity']}" for one in row.get("aspects", ())]
        rows.append((row["name"], row["text"], *times, *aspects))
    return sorted(rows)


# fmt: off
PUBLIC = {  # the kind, the rows, and how many are left out
    "array_cells.csv": ("captions", [
        ("a.jpg", "A kite hangs over the dunes at low tide."), ("a.jpg", "Someone flies a green kite."),
        ("a.jpg", "A windy beach."), ("b.jpg", "A kettle on a stove."), ("b.jpg", "Steam leaves a kettle."),
        ("c.jpg", "A lone bicycle.")], 0),
    "bare_ids.txt": ("captions", [
        ("a", "A fox under a hedge."), ("a", "A fox, half hidden, looks out."), ("b", "A row of beehives.")], 0),
    "space_for_tab.txt": ("captions", [
        ("a.jpg", "A boy on a swing ."), ("a.jpg", "A child swings high ."), ("b.jpg", "A wet terrier ."),
        ("b.jpg", "A dog shakes itself .")], 0),
    "chat.json": ("captions", [("a.jpg", "a lighthouse in fog"), ("b.jpg", "three pears in a bowl")], 0),
    "image_ids.jsonl": ("captions", [("a", "窗台上的一盆花"), ("b", "雨中的石桥"), ("c", "雨中的石桥")], 0),
    "flagged_captions.json": ("captions", [("a.jpg", "A jar of mustard on a shelf."), ("b.jpg", "A blue sock.")], 2),
    "twitter.tsv": ("posts", [
        ("a.jpg", "Riverside Club wins again at Elm Park", "Riverside Club=POS", "Elm Park=NEU"),
        ("b.jpg", "Another delay on Line Nine today", "Line Nine=NEG")], 0),
    "conflict.json": ("posts", [
        ("1", "The stew was hearty .", "stew=POS"), ("2", "The room is pretty yet loud ."),
        ("3", "Stale bread .", "bread=NEG")], 1),
    "validate_split.json": ("clips", [
        ("a.mp4", "a tram crosses a square"), ("a.mp4", "people wait for a tram"), ("b.mp4", "a choir rehearses")], 0),
    "youcook.json": ("clips", [
        ("a.mp4", "grate the carrots", 0, 3), ("a.mp4", "stir in the raisins", 4, 7),
        ("b.mp4", "toast the seeds", 1, 6)], 0),
    "video_map.json": ("clips", [
        ("a.mp4", "A diver climbs a ladder.", 0, 4), ("a.mp4", "She jumps.", 4, 8),
        ("b.mp4", "A fence is painted.", 1, 7)], 0),
    "reversed_span.json": ("clips", [
        ("a.mp4", "A girl ties her skates.", 0, 3.1), ("b.mp4", "A man waxes a ski.", 0.5, 4),
        ("b.mp4", "He scrapes it.", 4, 7.5)], 1),
    "moment_windows.jsonl": ("clips", [
        ("a.mp4", "A cook tastes the broth.", 0, 2), ("a.mp4", "Guests sit down.", 4, 8),
        ("b.mp4", "A ferry docks.", 2, 6)], 0),
    "sta.txt": ("clips", [
        ("a.mp4", "someone hangs up a coat.", 0.5, 3), ("a.mp4", "someone switches on a lamp.", 3, 7.2),
        ("b.mp4", "someone waters a plant.", 1, 4.4)], 0),
}
# fmt: on


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_layouts_of_public_data_sets_read_without_options(preview, name, encoding, newline):
    found = preview((INPUTS / name).read_text("utf-8").replace("\n", newline).encode(encoding), name)
    kind, rows, skipped = PUBLIC[name]
    assert (found["kind"], summary(found), len(found["skipped"])) == (kind, sorted(rows), skipped)


@pytest.mark.parametrize(("name", "train"), [("youcook.json", 2), ("validate_split.json", 1)])
def test_their_splits_are_kept(preview, name, train):
    assert preview((INPUTS / name).read_bytes())["splits"] == {"train": train, "val": 1}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("frame_times.json", "beside 'fps', so it may count frames"),
        ("moment_chunks.json", "'times' looks like times"),
        ("semeval.xml", "is XML"),
        ("nested_labels.jsonl", "'labels' looks like labels"),
    ],
)
def test_other_public_layouts_are_refused_with_the_cause(preview, name, cause):
    with pytest.raises(UserError, match=cause):
        preview((INPUTS / name).read_bytes())


def test_each_line_of_older_automatic_captions_is_said_once(preview, media):
    found = preview((INPUTS / "rolling_old.vtt").read_bytes(), "a.en.vtt", videos=media / "videos")
    said = [("good morning all", 0.5, 1.7), ("the hens are awake", 3.7, 4.9), ("we start in the barn", 2.1, 3.3)]
    assert summary(found) == [("a.mp4", *cue) for cue in said]


def test_a_text_file_beside_a_picture_has_its_captions(tmp_path, media):
    folder = shutil.copytree(INPUTS / "sidecar", shutil.copytree(media / "images", tmp_path / "it"), dirs_exist_ok=True)
    found = vlp_jax.prepare(folder, dry_run=True)
    assert summary(found) == [("a.jpg", "A windmill at dawn."), ("b.jpg", "A basket of walnuts.")]
    assert [one["name"] for one in found["skipped"]] == ["c.jpg"]


def test_a_first_row_that_names_a_file_is_never_taken_for_a_title(preview):
    found = preview("Our photos\na.jpg\xa0A boy\nb.jpg\tA dog\n")
    assert summary(found) == [("a.jpg", "A boy"), ("b.jpg", "A dog")]
    assert [one["reason"] for one in found["skipped"]] == ["taken for a title"]


def test_a_broken_cue_among_many_spoils_only_itself(preview, media):
    cues = [f"{n + 1}\n00:00:0{n // 10},{n % 10}00 --> 00:00:0{n // 10},{n % 10}50\nword {n}\n" for n in range(90)]
    cues[4] = cues[4].replace("--> 00", "--> soon")
    found = preview("\n".join(cues), "a.srt", videos=media / "videos")
    assert sorted(row["text"] for row in found["rows"]) == sorted(f"word {n}" for n in range(90) if n != 4)
    assert [one["name"][-7:] for one in found["skipped"]] == ["line 18"]


@pytest.mark.parametrize("cell", ["('x', 'y')", "array(['x', 'y'], dtype=object)", "[None, 'x', 'y']", "['x'\n 'y']"])
def test_a_list_in_a_cell_gives_its_captions(preview, cell):
    assert summary(preview(f'image,caption\na.jpg,"{cell}"\n')) == [("a.jpg", "x"), ("a.jpg", "y")]


def test_no_list_of_texts_is_passed_over_or_taken_for_one_caption(preview):
    with pytest.raises(UserError, match="extra: texts are here and under data"):
        preview({"data": [RECORDS["captions"]("a")], "extra": [RECORDS["captions"]("b")]})
    with pytest.raises(UserError, match="line 2: a cell holds a list that cannot be read"):
        preview("image,caption\na.jpg,['x' nan 'y']\n")


def test_a_title_beside_a_description_is_a_caption_too(preview):
    found = preview("id,title,description,image\n1,Red mug,A mug of red clay,a.jpg\n2,Cap,,b.jpg\n")
    assert summary(found) == [("a.jpg", "A mug of red clay"), ("a.jpg", "Red mug"), ("b.jpg", "Cap")]


RECORDS = {
    "captions": lambda name: {"image": f"{name}.jpg", "caption": f"text {name}"},
    "posts": lambda name: {"text": f"text {name}", "sentiment": "positive"},
    "clips": lambda name: {"video": f"{name}.mp4", "caption": f"text {name}"},
    "idioms": lambda name: {"idiom": f"text {name}", "sentiment": "positive"},
}


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("form", ["keys", "wrapped keys", "sheets", "files", "rows"])
def test_splits_are_kept_in_every_form_for_every_kind(preview, tmp_path, monkeypatch, kind, form):
    splits = {split: [RECORDS[kind](name)] for split, name in {"test": "a", "Training": "b", "dev": "c"}.items()}
    if form == "sheets":
        book = openpyxl.Workbook()
        for split, (record,) in splits.items():
            book.create_sheet(split).append(list(record))
            book[split].append(list(record.values()))
        book.save(tmp_path / "book.xlsx")
        found = vlp_jax.prepare(tmp_path / "book.xlsx", dry_run=True)
    elif form == "files":
        for split, records in splits.items():
            (tmp_path / f"{split}.json").write_text(json.dumps(records))
        found = vlp_jax.prepare(tmp_path, dry_run=True)
    elif form == "rows":
        monkeypatch.chdir(tmp_path)
        found = vlp_jax.prepare((record | {"split": split} for split, (record,) in splits.items()), dry_run=True)
    else:
        found = preview({"version": 2, **splits} if form == "keys" else {"name": "Ours", "data": splits})
    assert found["kind"] == kind
    assert {row["text"]: row["split"] for row in found["rows"]} == {
        "text a": "test",
        "text b": "train",
        "text c": "val",
    }


@pytest.mark.parametrize(
    ("kind", "field", "values", "what"),
    [
        *((kind, "usage", ["train", "test"], "splits") for kind in RECORDS),
        *((kind, "is_deleted", [True, False], "flags") for kind in RECORDS),
        ("captions", "fold", [0, 1], "splits"),
        ("captions", "label", [0, 1], "flags"),
        ("clips", "in", [1, 2], "times"),
        ("clips", "StartFrame", [10, 20], "times"),
        ("clips", "windows", [[[0, 2]], [[1, 3]]], "times"),
        ("clips", "when", ["0:01-0:03", "0:02-0:04"], "times"),
        ("posts", "targets", [["text"], ["b"]], "labels"),
    ],
)
def test_a_field_that_matters_and_is_not_understood_is_refused_until_it_is_ignored(preview, kind, field, values, what):
    records = [RECORDS[kind](name) | {field: value} for name, value in zip("ab", values, strict=True)]
    with pytest.raises(UserError, match=f"'{field}' looks like {what}.*--ignore-column '{field}'"):
        preview(records)
    assert len(preview(records, ignore_column=field)["rows"]) == 2


def test_fields_that_do_not_matter_are_passed_over(preview):
    extra = {"duration": 8, "upload_time": "2020-01-31 10:00", "num_frames": 80, "size": "8 MB", "label": "cows"}
    extra |= {"timestamp": "2020-01-31T10:00:00", "url": "https://example.org/a.jpg", "fps": 10, "is_hd": True}
    assert summary(preview([RECORDS["clips"]("a") | extra])) == [("a.mp4", "text a")]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start (mm:ss),end (mm:ss)", "0:12,0:28"),
        ("t_start,t_end", "12,28"),
        ("starts_at,ends_at", "12,28"),
        ("start_ts,end_ts", "12,28"),
        ("start_s,end_s,fps", "12,28,25"),
        ("timestamp", "0:12-0:28"),
        ("timestamps", "12 - 28"),
        ("timestamps", "[12. 28.]"),
        ("segment", '"(12, 28)"'),
    ],
)
def test_times_are_read_under_their_usual_names(tmp_path, header, cells):
    (tmp_path / "c.csv").write_text(f"video,{header},caption\nfarm.mp4,{cells},we milk the cow\n")
    (row,) = read_clip_rows(open_source(tmp_path / "c.csv"), None)
    assert (row.start, row.end) == (12, 28)


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("image,caption", "a.jpg,text {}", ["a.jpg,one, two", ",nameless", 'a.jpg,"open']),
        ("text,sentiment", "text {},positive", ["Hi,happy", "Hi,positive,3", "x" * 10_001 + ",neutral"]),
        ("video,start,end,text", "a.mp4,0,2,text {}", ["a.mp4,soon,2,Hi", "a.mp4,1,,Hi", ",1,2,Hi"]),
        ("idiom,sentiment,split", "text {},neutral,train", [",neutral,train", "a,neutral,x", "b,neutral,train,1"]),
        ("", '{{"image": "a.jpg", "caption": "text {}"}}', ['{"image": "a.jpg", "cap', "[]]", '{"caption": "Hi"}']),
    ],
)
def test_a_few_bad_rows_are_listed_and_many_refuse_the_file(preview, header, good, bad):
    lines = [good.format(number) for number in range(300)]
    found = preview("\n".join([header, *lines[:7], *bad, *lines[7:]]))
    assert sorted(row["text"] for row in found["rows"]) == sorted(f"text {number}" for number in range(300))
    assert [one["name"].split(", ")[1] for one in found["skipped"]] == ["line 9", "line 10", "line 11"]
    with pytest.raises(UserError, match=r"line 9.*3 of 13 rows have a fault"):
        preview("\n".join([header, *lines[:7], *bad, *lines[7:10]]))


def test_a_dry_run_prints_only_json_loads_no_jax_and_agrees_with_the_real_run(tmp_path):
    rows = [f"post number {number},{'happy' if number == 5 else 'neutral'}" for number in range(60)]
    (tmp_path / "posts.csv").write_text("\n".join(["text,sentiment", *rows]))
    program = "import sys; from vlp_jax import cli; cli.main(sys.argv[1:]); assert 'jax' not in sys.modules"
    command = [sys.executable, "-c", program, "prepare", str(tmp_path / "posts.csv"), "--dry-run", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [path.name for path in tmp_path.iterdir()] == ["posts.csv"]

    assert cli.main(["prepare", str(tmp_path / "posts.csv"), "--out", str(tmp_path / "out")]) == 0
    splits = Dataset(tmp_path / "out").splits
    assert found["splits"] == {name: len(split) for name, split in splits.items()} == {"train": 47, "val": 6, "test": 6}
    stored = {(text, name) for name, split in splits.items() for _, text in split.captions()}
    assert {(row["text"], row["split"]) for row in found["rows"]} == stored
    with (tmp_path / "out" / "skipped.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1:] == [list(one.values()) for one in found["skipped"]] != []


def test_a_dry_run_names_the_format_and_the_fields(preview, tmp_path, capsys):
    preview((INPUTS / "twitter.tsv").read_bytes())
    assert cli.main(["prepare", str(tmp_path / "source.txt"), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "table, Twitter-2015" in printed and "aspects from aspects" in printed and "[Line Nine: NEG]" in printed


def test_rows_from_python_give_the_data_set_that_their_file_gives(tmp_path, media):
    rows = [{"video": Path(f"{n}.mp4"), "timestamps": np.array([1.0, 2.5]), "caption": ("Hi", n)} for n in "abc"]
    out = vlp_jax.prepare(iter(rows), out=tmp_path / "out", videos=str(media / "videos"), frames=2, frame_size="8x8")
    (tmp_path / "c.csv").write_text("video,start,end,text\n" + "".join(f"{n},1,2.5,Hi\n{n},1,2.5,{n}\n" for n in "abc"))
    options = ["--videos", str(media / "videos"), "--frames=2", "--frame-size=8x8", "--out", str(tmp_path / "same")]
    assert cli.main(["prepare", str(tmp_path / "c.csv"), *options]) == 0
    from_rows = {name: split.fingerprint for name, split in Dataset(out).splits.items()}
    from_file = {name: split.fingerprint for name, split in Dataset(tmp_path / "same").splits.items()}
    assert from_rows == from_file and len(from_rows) == 3
    with pytest.raises(UserError, match=r"no option image\. Did you mean images"):
        vlp_jax.prepare(rows, out=tmp_path / "other", image="photos")


@pytest.mark.parametrize("first", ["import vlp_jax.prepare.options", "from vlp_jax import prepare", "pass"])
def test_prepare_is_a_function_and_a_package_in_any_order_of_import(first):
    program = f"""import sys, vlp_jax; {first}
assert callable(vlp_jax.prepare) and "numpy" not in sys.modules
from vlp_jax.prepare.options import Part
import vlp_jax.prepare.options as options
assert callable(vlp_jax.prepare) and vlp_jax.prepare.options is options"""
    subprocess.run([sys.executable, "-c", program], check=True)


SAMPLES = {
    "gbk": "心花怒放 垂头丧气 画蛇添足 一只狗在草地上奔跑 两个孩子在海边玩耍 桌上有一杯咖啡 狗",
    "big5": "心花怒放 垂頭喪氣 畫蛇添足 一隻狗在草地上奔跑 兩個孩子在海邊玩耍 桌上有一杯咖啡 貓",
    "shift_jis": "犬が走っている 海辺で遊ぶ子供たち 赤い車 テーブルの上のコーヒー 東京駅 猫 富士山と桜",
    "cp1252": "A_café Ein_Mädchen_läuft_über_die_Straße déjà_vu Un_garçon El_niño “ball” £5_note São_João 20°C",
    "cp1251": "Собака_бежит Кот Дети_играют_на_пляже Красная_машина",
    "cp1250": "Żółty_pies_biegnie Dziewczynka_na_łące Příliš_žluťoučký_kůň",
    "mac_roman": "A_café Ein_Mädchen_läuft_über_die_Straße déjà_vu Un_garçon the_dog\u2019s_ball",
    "euc_kr": "개가_달린다 해변에서_노는_아이들 빨간_자동차 고양이",
}


@pytest.mark.parametrize("encoding", SAMPLES)
def test_a_short_file_in_a_legacy_encoding_is_read_rightly_or_refused(tmp_path, encoding):
    rng, path, read = random.Random(0), tmp_path / "c.csv", 0
    for count in [1, 2, 3, 10] * 8:
        texts = [text.replace("_", " ") for text in rng.choices(SAMPLES[encoding].split(), k=count)]
        text = "image,caption\n" + "".join(f"{n}.jpg,{text}\n" for n, text in enumerate(texts))
        path.write_bytes(text.encode(encoding))
        assert reading.decode_file(path, encoding) == text
        try:
            assert reading.decode_file(path, None) == text
            read += 1
        except UserError as error:
            assert "--encoding" in str(error)
    assert read >= 24 if encoding in ("gbk", "big5", "shift_jis", "cp1252") else read == 0


def test_a_file_that_is_too_large_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(UserError, match=r"has 5\.0 GiB, and the limit is 2 GiB"):
        reading.read_file(tmp_path / "huge.csv")
    monkeypatch.setattr(reading, "decode_file", lambda *_: bytes(2**60))
    with pytest.raises(UserError, match=r"huge\.csv does not fit the memory"):
        reading.read_file(tmp_path / "huge.csv")


def test_a_far_away_cell_of_a_workbook_widens_no_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["idiom", "sentiment"], ["see red", "negative"]):
        book.active.append(row)
    book.active.cell(1, 16384).value = book.active.cell(100_000, 16384).value = "a note"
    book.save(tmp_path / "l.xlsx")
    (record,) = reading.read_file(tmp_path / "l.xlsx").records
    assert record.values == {"idiom": "see red", "sentiment": "negative"}


def lay_out(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def splits_of(found):
    return {row["name"]: row["split"] for row in found["rows"]}


@pytest.mark.parametrize(
    "sheets",
    [
        {"Jan": "image,caption", "Feb": "image,caption,id"},
        {"train": "image,caption", "Sheet2": "image,caption,id"},
        {"Train": "image,caption", "Test": "image,caption", "Train 2": "image,caption"},
        {"Jan": "image,caption", "Feb": "b.jpg,No header"},
    ],
)
def test_no_sheet_of_rows_is_passed_over(tmp_path, sheets):
    book = openpyxl.Workbook()
    for name, header in sheets.items():
        book.create_sheet(name).append(header.split(","))
        book[name].append(["a.jpg", "A dog"])
    book.save(tmp_path / "x.xlsx")
    with pytest.raises(UserError, match="has rows on the sheets") as refusal:
        reading.read_file(tmp_path / "x.xlsx")
    assert all(repr(name) in str(refusal.value) for name in sheets)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("test_2016.json", "test_2016.json looks like a split"),
        ("val_seen.json", "val_seen.json looks like a split"),
        ("test.json val_2.csv", "val_2.csv looks like a split"),
        ("val.json dev.json", "dev.json and val.json are both the val split"),
        ("val.json", "val.json, record 1: its split is train, unlike its file's name"),
    ],
)
def test_no_split_in_a_folder_is_passed_over(tmp_path, names, message):
    rows = [{"image": "a.jpg", "caption": "A dog", "split": "train"}]
    with pytest.raises(UserError, match=message):
        vlp_jax.prepare(lay_out(tmp_path, dict.fromkeys(["train.json", *names.split()], rows)), dry_run=True)


def test_the_only_file_of_a_folder_keeps_its_own_splits(tmp_path, media):
    splits = {"a.jpg": "test", "b.jpg": "train", "c.jpg": "val"}
    lay_out(tmp_path, {"train.json": [{"image": name, "caption": "Hi", "subset": one} for name, one in splits.items()]})
    assert splits_of(vlp_jax.prepare(tmp_path, images=media / "images", dry_run=True)) == splits


def test_the_folders_in_names_are_splits(preview, tmp_path, media):
    splits = {"test/a.jpg": "test", "test/b.jpg": "test", "train/c.jpg": "train"}
    for name in ("train", "test"):
        (tmp_path / name).symlink_to(media / "images")
    table = "image,caption\n" + "".join(f"{name},Hi\n" for name in splits)
    assert splits_of(preview(table)) == splits
    assert sorted(splits_of(preview(table, ignore_column=["split"])).values()) == ["test", "train", "val"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("image,caption,train,test\na.jpg,Hi,TRUE,FALSE\nb.jpg,Ho,FALSE,TRUE", {}, "'train' looks like splits"),
        ("image,caption,Usage\na.jpg,Hi,Training\nb.jpg,Ho,PublicTest", {}, "'Usage' looks like splits"),
        ("positive,Profit rose\nnegative,Sales fell", {"no_images": True}, "first column may hold labels"),
        ("[Script Info]\n\n[Events]\nFormat: Start, End, Text\nDialogue: 0:00:01,0:00:02,Hi", {}, "SubStation"),
        ("video,start,end,caption\na.mp4,0,60,Hi\nb.mp4,2,110,Ho", {}, "line 2: it ends at 60 s.*may count frames"),
        ("image,caption\na.jpg,\"{'A dog', 'A pet'}\"", {}, "line 2: caption holds a printed Python value"),
        ("image,caption\na.jpg,b'A dog'", {}, "line 2: caption holds a printed Python value"),
        ("tweet,sentiment\nb'Nice',positive", {}, "line 2: post 1: tweet holds a printed Python value"),
        ("image,caption\na.jpg,Собака бежит по зелёной траве".encode("cp1251"), {}, "try --encoding windows-1251"),
        ("image,caption\na.jpg,A café in Malmö".encode("mac_roman"), {}, r"name its encoding with --encoding\.$"),
    ],
)
def test_what_would_be_misread_is_refused_with_its_cause(preview, content, options, message):
    with pytest.raises(UserError, match=message):
        preview(content, **options)


@pytest.mark.parametrize(
    "content",
    [
        "1\n00:00:01,000 --> 00:00:02,000\nHi\n\n2\n00:00:02,000 --> 00:00:02,500\n\n"
        "3\n00:00:03,000 --> 00:00:04,000\n42",
        "1 \n00:00:01,000 --> 00:00:02,000\nHi\n\n2 \n00:00:03,000 --> 00:00:04,000\n42\n",
        "1\n00:00:01 --> 00:00:02\nHi\n\n2\n00:00:03 --> 00:00:04\n42\n",
        "1\n\n0:00:01,0-->0:00:02,00\n\nHi\n\n\n2\n\n00:00:03.000 --> 00:00:04.000 X1:40 X2:600\n\n42\n",
        "00:01,000 --> 00:02,000\nHi\n\n00:03,000 --> 00:04,000\n42\n\n00:04,000 --> 00:04,100\n",
        {"text": "Hi 42", "chunks": [{"timestamp": [1.0, 2.0], "text": " Hi"}, {"timestamp": [3, 4], "text": " 42"}]},
    ],
)
def test_loosely_written_transcripts_are_read(preview, media, content):
    assert summary(preview(content, "a.srt", videos=media / "videos")) == [("a.mp4", "42", 3, 4), ("a.mp4", "Hi", 1, 2)]


@pytest.mark.parametrize(
    "text", ["1\n00:00:00,500 --> 00:00:02,000\nHi", "[00:00.000 --> 00:02.000]  Hi", "0.5\t2.0\tHi", "0:00\nHi"]
)
def test_a_timed_text_file_is_no_caption_of_a_whole_video(tmp_path, text):
    with pytest.raises(UserError, match=r"a\.txt has times"):
        read_clip_rows(open_source(lay_out(tmp_path, {"a.mp4": "", "a.txt": text})), None)
    (row,) = read_clip_rows(open_source(lay_out(tmp_path, {"a.txt": "2 cows, 3 pigs"})), None)
    assert row.text == "2 cows, 3 pigs"


def test_times_may_overshoot_a_little_and_a_few_by_far(preview):
    assert len(preview("video,start,end,caption\na.mp4,0,12,Hi\nb.mp4,1,12,Ho\nc.mp4,0,99,Ha")["rows"]) == 3


def test_labels_of_spans_and_foils_are_heeded(preview):
    posts = [{"text": "Bad wine", "aspects": [{"term": "wine", "label": label}]} for label in ("negative", "ASPECT")]
    assert sorted(row[2] for row in summary(preview(posts))) == ["wine=NEG", "wine=None"]
    texts = [{"image_id": 0, "caption": "A dog", "foil": False}, {"image_id": 0, "caption": "A cow", "foil": True}]
    found = preview({"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": texts})
    assert summary(found) == [("a.jpg", "A dog")]
    assert [one["reason"] for one in found["skipped"]] == ["marked foil"]


def test_the_values_of_python_and_its_libraries_become_their_texts(preview, media):
    found = preview("image,caption\na.jpg,\"[np.str_('x'), np.str_('y')]\"\nb.jpg,<NA>\nc.jpg,np.str_('z')")
    assert summary(found) == [("a.jpg", "x"), ("a.jpg", "y"), ("c.jpg", "z")]
    for value in ([b"x", np.bytes_(b"y")], {"y", "x"}, {1: "x", 2: "y"}.values(), map(str, "xy")):
        rows = [{"image": b"a.jpg", "caption": value, "thumbnail": b"\xff"}]
        assert summary(vlp_jax.prepare(rows, images=media / "images", dry_run=True)) == [("a.jpg", "x"), ("a.jpg", "y")]
    for value in (b"\xff", object()):
        with pytest.raises(UserError, match="row 1: caption holds a printed Python value"):
            vlp_jax.prepare([{"image": "a.jpg", "caption": value}], images=media / "images", dry_run=True)
