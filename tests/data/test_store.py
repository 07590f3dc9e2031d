import json
import pickle

import numpy as np
import pytest

from vlp_jax.data.captions.pairs import PreparedPairs
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import Dataset, DatasetWriter, Listing, StoredExample
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError

FEATURES = FeatureInfo("drawn", width=5, classes=3, settings={"size": 64})


def image(number):
    rng, count = np.random.default_rng(number), number + 1
    regions = Regions(
        rng.normal(size=(count, 5)).astype(np.float16),
        rng.random((count, 4), np.float32),
        rng.random((count, 3)).astype(np.float16),
        ("犬",) * count,
        rng.random((count, 2), np.float32) if number % 2 else None,
    )
    return StoredExample(f"{number}.jpg", regions, {f"c{number}": f"café {number}"})


def write(out, shards):
    writer = DatasetWriter(out, FEATURES, "job")
    for number, members in enumerate(shards):
        writer.write_shard("train", number, [image(member) for member in members])
    writer.write_shard("val", 0, [])
    writer.finish({"train": len(shards), "val": 1})
    return Dataset(out)


def test_what_is_written_is_read_across_full_and_empty_shards(tmp_path):
    dataset = write(tmp_path / "out", [[], [0, 1], [], [2]])
    assert (dataset.features, list(dataset.splits)) == (FEATURES, ["train"])
    split = pickle.loads(pickle.dumps(dataset.split("train")))
    assert (len(split), split.caption_count) == (3, 3)
    listings = list(split.listings())
    assert listings == [Listing(f"{n}.jpg", n + 1, {f"c{n}": f"café {n}"}, []) for n in range(3)]
    for number in (2, 0, 1):
        np.testing.assert_equal(vars(Regions.decode(split.payload(number))), vars(image(number).payload))


def test_details_come_back_and_counts_are_added_up_over_shards(tmp_path):
    writer = DatasetWriter(tmp_path / "out", FEATURES, "job", version=2)
    for number in range(3):
        example = StoredExample(str(number), None, {}, details=[number, {"a": None}], counts={"some": number, "no": 0})
        writer.write_shard("train", number, [example] * 2)
    writer.finish({"train": 3})
    dataset = Dataset(tmp_path / "out")
    assert (dataset.version, dataset.split("train").counts) == (2, {"some": 6, "no": 0})
    assert list(dataset.split("train").listings())[-1] == Listing("2", 0, {}, [2, {"a": None}])


def test_the_fingerprint_follows_the_contents(tmp_path):
    first, same, other = (
        write(tmp_path / name, shards).split("train").fingerprint
        for name, shards in {"a": [[0, 1]], "b": [[0, 1]], "c": [[0, 2]]}.items()
    )
    assert first == same != other


def test_unfinished_work_is_kept_for_the_same_job_only(tmp_path):
    out = tmp_path / "out"
    DatasetWriter(out, FEATURES, "job").write_shard("train", 0, [image(0)], {"bad.jpg": "damaged"})
    with pytest.raises(UserError, match="unfinished"):
        Dataset(out)
    with pytest.raises(UserError, match="other inputs or settings"):
        DatasetWriter(out, FEATURES, "another job")
    writer = DatasetWriter(out, FEATURES, "job")
    assert (writer.has_shard("train", 0), writer.has_shard("train", 1)) == (True, False)
    assert writer.skipped({"train": 1}) == {"bad.jpg": "damaged"}
    writer.finish({"train": 1})
    assert sorted(path.name for path in tmp_path.glob("**/*.json")) == ["dataset.json", "shard.json"]
    with pytest.raises(UserError, match="already exists"):
        DatasetWriter(out, FEATURES, "job")


def test_a_misspelt_split_and_a_later_format_are_refused(tmp_path):
    with pytest.raises(UserError, match="Did you mean train"):
        write(tmp_path / "out", [[0]]).split("trian")
    manifest = tmp_path / "out" / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Dataset(tmp_path / "out")


@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    dataset = write(tmp_path / "out", [[0, 1]])
    path = tmp_path / "out" / "train" / "00000" / "images.array_record"
    content, features = path.read_bytes(), image(1).payload.features_RD.tobytes()
    path.write_bytes(content[:100] if damage == "cut" else content.replace(features, features[::-1]))
    if damage == "deleted":
        path.unlink()
    with pytest.raises(UserError, match=r"images\.array_record is (damaged|missing)"):
        dataset.split("train").payload(1)


def test_a_manifest_with_parts_missing_is_named(tmp_path):
    write(tmp_path / "out", [[0]])
    manifest = tmp_path / "out" / "dataset.json"
    manifest.write_text(manifest.read_text().replace("images_per_shard", "images"))
    with pytest.raises(UserError, match=r"dataset\.json is damaged"):
        Dataset(tmp_path / "out")


def test_tags_are_indexed_when_asked_for_and_outlast_the_cut_of_regions(tmp_path, monkeypatch):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    tokenizer = learn_word_pieces(["犬 café"])
    split = write(tmp_path / "out", [[0], [], [2]]).split("train")
    pairs = PreparedPairs(kind_named("captions"), split, tokenizer, max_regions=2)
    unasked, indexes = pickle.dumps(pairs), len(list(tmp_path.glob("index/*/")))
    assert (pairs.tag_lengths.tolist(), pairs.region_counts.tolist()) == ([1, 3], [1, 2])
    assert len(list(tmp_path.glob("index/*/"))) == indexes + 1
    for copy in (unasked, pickle.dumps(pairs)):
        assert pickle.loads(copy).tags(1).tolist() == [tokenizer.ids["犬"]] * 3
