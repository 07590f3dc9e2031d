import base64
import itertools
import json
import os
import pickle
import shutil

import numpy as np
import pytest

from vlp_jax.data.corpus import names_original_data, open_corpus
from vlp_jax.data.oscar_files import features as feature_rows
from vlp_jax.data.oscar_files.features import FeatureTsv
from vlp_jax.data.oscar_files.tables import read_candidates, read_image_keys
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError

TOKENIZER = learn_word_pieces(["a dog cat teddy bear the quick brown fox jumps over lazy"])
WIDTH = 12
FORMS = {
    "json": lambda n, text: json.dumps({"num_boxes": n, "features": text}),
    "sorted": lambda n, text: json.dumps({"features": text, "num_boxes": n}, separators=(",", ":")),
    "plain": lambda n, text: f"{n}\t{text}",
    "escaped": lambda n, text: json.dumps({"num_boxes": n, "features": text}).replace("/", "\\/"),
    "more keys": lambda n, text: json.dumps({"h": 4, "features": text, "num_boxes": n, "w": [3]}),
    "more columns": lambda n, text: f"{n}\t640\tAAAA\t {text} ",
}


def stored(regions):
    return np.concatenate([regions.features_RD, regions.geometry_R7[:, :6]], axis=1)


def drawn(boxes, width=WIDTH, seed=0):
    return np.random.default_rng([seed, boxes]).random((boxes, width), np.float32)


def feature_row(key, values, form="json"):
    return f"{key}\t{FORMS[form](len(values), base64.b64encode(values.tobytes()).decode())}"


def label_row(key, *classes):
    return f"{key}\t{json.dumps([{'class': name} for name in classes])}"


def save(path, value):
    """As the legacy torch.save writes a value without tensors."""
    path.write_bytes(b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}, value, [])))
    return path


FEATURES = [feature_row("007", drawn(3)), feature_row("b", drawn(0)), feature_row("9", drawn(5))]
LABELS = [label_row("007", "teddy bear", "dog"), label_row("b", "cat"), label_row("9")]
CAPTIONS = [{"image_id": 9, "id": 4, "caption": "a dog"}, {"image_id": 7, "caption": ""}]


def write(folder, features=FEATURES, labels=LABELS, captions=CAPTIONS):
    folder.mkdir(exist_ok=True)
    (folder / "f.tsv").write_text("".join(f"{row}\n" for row in features))
    (folder / "l.tsv").write_text("".join(f"{row}\n" for row in labels))
    (folder / "c.json").write_text(json.dumps(captions))
    (folder / "train.yaml").write_text("img: absent.tsv\nfeature: f.tsv\nlabel: l.tsv\ncaption: c.json\n")
    return folder


def open_pairs(path, split="train", max_regions=100):
    return open_corpus(str(path)).pairs(split, TOKENIZER, max_regions)


def contents(pairs):
    return {
        name: (
            stored(pairs.regions(image)).tolist(),
            pairs.tags(image).tolist(),
            [text for (_, text), shown in zip(pairs.captions(), pairs.caption_images, strict=True) if shown == image],
        )
        for image, name in enumerate(pairs.image_names())
    }


@pytest.fixture
def samples(golden, tmp_path):
    return shutil.copytree(golden / "oscar/data", tmp_path / "data", copy_function=shutil.copyfile)


def test_the_captioning_sample_is_read_as_it_is_stored(golden):
    folder = golden / "oscar/data/coco_caption"
    corpus, pairs = open_corpus(str(folder)), open_pairs(folder)
    entries = json.loads((folder / "train_caption.json").read_text())
    assert list(pairs.captions()) == [(str(entry["id"]), entry["caption"]) for entry in entries]
    assert list(corpus.texts("train")) == [entry["caption"] for entry in entries]
    assert [pairs.image_names()[image] for image in pairs.caption_images] == [entry["image_id"] for entry in entries]
    features, labels = ((folder / f"train.{kind}.tsv").read_text().splitlines() for kind in ("feature", "label"))
    for image, (feature, label) in enumerate(zip(features, labels, strict=True)):
        fields, tags = json.loads(feature.split("\t")[1]), [one["class"] for one in json.loads(label.split("\t")[1])]
        assert stored(pairs.regions(image)).tobytes() == base64.b64decode(fields["features"])
        assert pairs.regions(image).features_RD.shape == (fields["num_boxes"], corpus.features.width)
        assert pairs.tags(image).tolist() == TOKENIZER.encoder()([" ".join(tags)])[0]
    assert (corpus.splits, corpus.features.classes) == (["test", "train"], 0)
    assert open_corpus(str(folder / "test.yaml")).splits == ["test"]
    assert names_original_data(str(folder))


def test_all_layouts_of_the_samples_agree(samples, tmp_path):
    folder = samples / "coco_ir"
    expected, pairs = contents(open_pairs(samples / "coco_caption")), open_pairs(folder, "test")
    assert contents(pairs) == expected
    assert pairs.image_names() == [str(key) for key in read_torch_file(folder / "test_captions.pt")]
    assert open_corpus(str(folder)).splits == ["minival", "test", "train"]

    for name in ("features.tsv", "predictions.tsv"):
        (folder / name).rename(tmp_path / name)
    assert open_pairs(f"{folder}:{tmp_path / 'features.tsv'}", "test").fingerprint == pairs.fingerprint

    of_2020 = open_pairs(folder, "test")
    assert contents(pickle.loads(pickle.dumps(of_2020))) == expected
    assert of_2020.image_names() == [str(key) for key in read_torch_file(folder / "test_img_frcnn_feats.pt")]
    with pytest.raises(UserError, match=r"neither features\.tsv nor train_img_frcnn_feats\.pt"):
        open_pairs(folder, "train")


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [False, True])
def test_saved_tensors_of_any_layout(tmp_path, zipped):
    import torch

    whole = torch.rand(20, WIDTH)
    tensors = {5: whole[3:7], 2: whole.T.contiguous().T[::2], 8: whole.half(), 1: whole.double(), 0: whole[:0]}
    torch.save(tensors, tmp_path / "train_img_own_feats.pt", _use_new_zipfile_serialization=zipped)
    torch.save({2: ["a dog"]}, tmp_path / "train_captions.pt")
    pairs = open_pairs(tmp_path, max_regions=8)
    for image, tensor in enumerate(tensors.values()):
        np.testing.assert_array_equal(stored(pairs.regions(image)), tensor[:8].float().numpy())


def test_empty_things_have_zero_length_and_captions_keep_their_order(tmp_path):
    pairs = open_pairs(write(tmp_path), max_regions=4)
    assert (pairs.image_names(), list(pairs.captions())) == (["007", "b", "9"], [("4", "a dog"), ("1", "")])
    assert (pairs.caption_images.tolist(), pairs.caption_lengths.tolist()) == ([2, 0], [2, 0])
    assert (pairs.region_counts.tolist(), pairs.tag_lengths.tolist()) == ([3, 0, 4], [3, 1, 0])
    assert stored(pairs.regions(1)).shape == (0, WIDTH)
    np.testing.assert_array_equal(stored(pairs.regions(2)), drawn(5)[:4])


def test_a_split_needs_no_captions_and_its_neighbours_no_files(tmp_path, messages):
    (write(tmp_path) / "test.yaml").write_text(f"feature: {tmp_path / 'f.tsv'}\nlabel: l.tsv\n")
    (tmp_path / "val.yaml").write_text("feature: absent.tsv\nlabel: l.tsv\n")
    (tmp_path / "environment.yaml").write_text("label: mine\n")
    pairs = open_pairs(tmp_path, "test")
    assert (len(pairs.region_counts), len(pairs.caption_lengths), list(pairs.captions())) == (3, 0, [])
    assert open_corpus(str(tmp_path)).splits == ["test", "train"]
    assert "The split val cannot be used" in messages.text
    with pytest.raises(UserError, match=r"val\.yaml names the feature file absent\.tsv"):
        open_pairs(tmp_path, "val")


def test_windows_files_read_like_clean_ones_and_nothing_is_written_beside_them(tmp_path):
    clean, windows = write(tmp_path / "clean"), write(tmp_path / "windows")
    for path in windows.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert contents(open_pairs(windows)) == contents(open_pairs(clean))
    assert open_pairs(windows).fingerprint == open_pairs(clean).fingerprint
    assert len(list(windows.iterdir())) == 4


def test_a_changed_file_is_read_again(tmp_path):
    before = open_pairs(write(tmp_path))
    (tmp_path / "l.tsv").write_text("\n".join([*LABELS[:2], label_row("9", "dog")]))
    after = open_pairs(tmp_path)
    assert after.tag_lengths.tolist() == [3, 1, 1]
    assert after.fingerprint != before.fingerprint


def test_a_pickled_copy_carries_no_arrays(tmp_path):
    pairs = open_pairs(write(tmp_path))
    expected, copy = contents(pairs), pickle.dumps(pairs)
    assert b"numpy" not in copy
    assert contents(pickle.loads(copy)) == expected


@pytest.mark.parametrize("seed", range(60))
def test_the_index_finds_every_row_whatever_the_lineidx_says(tmp_path, seed):
    rng = np.random.default_rng(seed)
    width, ending = rng.integers(7, 40), str(rng.choice(["\n", "\r\n"]))
    arrays = [drawn(boxes, width, seed) for boxes in rng.permutation([2, *rng.integers(0, 6, rng.integers(12))])]
    forms = rng.choice(list(FORMS), rng.integers(1, 3))
    rows = [feature_row(f"é{n}"[n % 5 > 0 :], values, rng.choice(forms)) for n, values in enumerate(arrays)]
    text = rng.choice(["", "\ufeff"]) + ending.join(rows) + ending * int(rng.integers(3))
    (tmp_path / "f.tsv").write_bytes(text.encode())
    starts = [0, *itertools.accumulate(len((row + ending).encode()) for row in rows[:-1])]
    listed = [starts, starts[::2], starts[::-1], [s + 1 for s in starts], [0, -4, 10**30], ["x"], None][seed % 7]
    if listed:
        (tmp_path / "f.lineidx").write_text("\n".join(map(str, listed)))
    file = FeatureTsv(tmp_path / "f.tsv")
    assert file.image_keys() == [row.split("\t")[0] for row in rows]
    for (image, values), most in itertools.product(enumerate(arrays), (1, 2, 9)):
        np.testing.assert_array_equal(stored(file.regions(image, most)), values[:most])


@pytest.mark.parametrize(("form", "lineidx"), [("json", False), ("plain", False), ("plain", True), ("sorted", True)])
def test_indexing_reads_only_the_ends_of_rows_and_only_once(tmp_path, monkeypatch, form, lineidx):
    rows = [feature_row(n, drawn(10 + n, 500), form) + "\n" for n in range(20)]
    (tmp_path / "f.tsv").write_text("".join(rows))
    if lineidx:
        starts = itertools.accumulate(map(len, rows[:-1]), initial=0)
        (tmp_path / "f.lineidx").write_text("".join(f"{start}\n" for start in starts))
    file, sizes, pread = FeatureTsv(tmp_path / "f.tsv"), [], os.pread
    assert file.stored_width == 500
    monkeypatch.setattr(feature_rows, "_parse_row", None)
    monkeypatch.setattr(os, "pread", lambda fd, size, start: sizes.append(size) or pread(fd, size, start))
    assert file.index["counts"].tolist() == list(range(10, 30))
    assert sum(sizes) < 1000 * len(rows)
    sizes.clear()
    assert len(FeatureTsv(file.path).image_keys()) == len(rows)
    file.regions(7, 3)
    assert sizes == [3 * 500 * 4 * 4 // 3]


@pytest.mark.parametrize("form", ["json", "sorted", "plain"])
def test_a_cut_anywhere_in_the_last_row_is_found_on_opening(tmp_path, form):
    rows = [feature_row(key, drawn(2), form) for key in ("007", "b", "9")]
    write(tmp_path, rows)
    for name, whole in (("l.tsv", LABELS), ("f.tsv", rows)):
        for kept in range(1, len(whole[2])):
            (tmp_path / name).write_text("\n".join([*whole[:2], whole[2][:kept]]))
            with pytest.raises(UserError, match=f"{name}, row 3: the file seems to be cut off"):
                open_corpus(str(tmp_path))


def with_last(values):
    return {"features": [*FEATURES[:2], feature_row("9", values)]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_last(drawn(2, WIDTH + 1)), r"f\.tsv, row 3: a box has 13 values, and those of earlier rows have 12"),
        (with_last(drawn(2) * np.float32("inf")), r"f\.tsv, row 3: .* NaN or infinity"),
        ({"features": [feature_row("007", drawn(3).astype(np.float64))]}, "row 1: the features are float64"),
        ({"features": [feature_row("007", drawn(3).astype(np.float16).astype(np.float64))]}, "are float64"),
        ({"features": [feature_row("007", np.random.default_rng(0).random((3, WIDTH)))]}, "are float64"),
        ({"features": [feature_row("007", drawn(3, 4))]}, "row 1: a box has only 4 values"),
        ({"features": [*FEATURES[:2], FEATURES[2][:50] + "*" + FEATURES[2][51:]]}, "row 3: .* not valid base64"),
        ({"features": [FEATURES[0], FEATURES[2][:-9], FEATURES[2]]}, r"f\.tsv, row 2: .* not valid JSON"),
        ({"features": [FEATURES[0].replace(": 3,", ": 5,")]}, "row 1: 144 bytes of features do not make 5 boxes"),
        ({"features": FEATURES[::-1]}, r"l\.tsv, row 1: the image is 007, but that row of .*f\.tsv has 9"),
        ({"features": FEATURES[:2]}, r"l\.tsv has 3 rows, and .*f\.tsv has 2"),
        ({"features": []}, "has no row with features"),
        ({"features": LABELS}, "row 1: .* Check that this is the file of features"),
        ({"labels": FEATURES}, "row 1: .* Check that this is the file of labels"),
        ({"labels": [LABELS[0], "b\t[{'class': 'cat'}]"]}, r"l\.tsv, row 2: the labels are not valid JSON"),
        ({"labels": ['007\t"[{""class"": ""cat""}]"']}, "row 1: the JSON is in quotes"),
        ({"features": FEATURES * 2, "labels": LABELS * 2}, "row 4: the image 007 is in row 1 too"),
        ({"captions": [*CAPTIONS, {"image_id": "z", "caption": "a"}]}, r"c\.json, entry 3: the image z is not in"),
        ({"captions": [{"image_id": "b", "caption": None}]}, r"c\.json, entry 1: it needs"),
    ],
)
def test_faults_of_captioning_files_are_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        open_pairs(write(tmp_path, **change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feature: f.tsv\n", "names no label file"),
        ("feature: [f.tsv\n", "not valid YAML"),
        ("feature: old.tsv\nlabel: l.tsv\nfeature: f.tsv\n", '"feature" is given twice'),
    ],
)
def test_faults_of_a_yaml_file_are_named(tmp_path, text, message):
    (write(tmp_path) / "train.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        open_corpus(str(tmp_path))


def test_faults_of_retrieval_files_are_named(samples, messages):
    folder = samples / "coco_ir"
    key = next(iter(read_torch_file(folder / "test_captions.pt")))
    (folder / "imageid2idx.json").write_text(json.dumps({key: 10**6}))
    with pytest.raises(UserError, match=rf"features\.tsv, row \d+: the image {key} is here, but .*imageid2idx"):
        open_pairs(folder, "test")
    (folder / "imageid2idx.json").unlink()
    for captions, message in (({key: ["a"], 10**9: ["b"]}, "lacks 1 of the 2 images"), ({key: "a"}, "not a list")):
        save(folder / "train_captions.pt", captions)
        with pytest.raises(UserError, match=message):
            open_pairs(folder)
    (folder / "predictions.tsv").write_text("")
    with pytest.raises(UserError, match=r"predictions\.tsv lacks"):
        open_pairs(folder, "test")
    (folder / "predictions.tsv").unlink()
    assert not open_pairs(folder, "test").tag_lengths.any()
    assert "have no tags" in messages.text
    with pytest.raises(UserError, match=r"absent\.tsv is not a file"):
        open_corpus(f"{folder}:absent.tsv")


def test_lists_spell_keys_as_the_pairs_do(golden, tmp_path):
    folder = golden / "oscar/data/coco_ir"
    assert set(read_image_keys(folder / "test_img_keys_subset.tsv")) < set(open_pairs(folder, "test").image_names())
    assert set(read_candidates(next(folder.glob("minival_caption_indexs_*.pt")))) == set(
        open_pairs(folder, "minival").image_names()
    )
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf0042\r\n\r\n 0 \r\n")
    assert read_image_keys(tmp_path / "keys") == ["42", "0"]
    saved = save(tmp_path / "top.pt", {4: "[[5, 1]]", "5": [("04", 0)]})
    assert read_candidates(saved) == {"4": [("5", 1)], "5": [("4", 0)]}


def test_faults_of_lists_are_named(tmp_path):
    for text, message in (("\n", "lists no images"), ("1\n2\n01\n", "line 3: .* on line 1"), ("1\t2", "not a key")):
        (tmp_path / "keys").write_text(text)
        with pytest.raises(UserError, match=message):
            read_image_keys(tmp_path / "keys")
    for value in ({4: [[5, -1]]}, {4: ["a dog"]}, {4: "[["}, [4]):
        with pytest.raises(UserError, match=r"top\.pt"):
            read_candidates(save(tmp_path / "top.pt", value))
