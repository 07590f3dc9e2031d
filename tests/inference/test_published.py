"""`index` and `predict` read shards and globs, and their results still show their pictures."""

import json

import numpy as np
import pytest

import vlp_jax
from tests.published import jpeg, write_hub_parquet, write_img2dataset, write_parquet, write_tar, write_webdataset
from vlp_jax import cli, opening
from vlp_jax.errors import UserError


@pytest.mark.parametrize("output_format", ["files", "webdataset", "parquet"])
def test_each_picture_is_found_and_shown(output_format, siglip, tmp_path):
    index = siglip.index(write_img2dataset(tmp_path / "source", range(10), output_format), tmp_path / "index")
    assert len(index) == 10
    best = index.search_like(jpeg(7))[0]
    assert "000000007" in best.image
    assert best.score == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(*siglip.embed_images([index.still(best.image, 64), jpeg(7)]), atol=1e-5)
    page = tmp_path / "page.html"
    assert cli.main(["search", str(tmp_path / "index"), "--like", best.image, "--html", str(page)]) == 0
    assert page.read_text().count("<img") == 11


def test_an_update_encodes_only_a_new_shard(siglip, tmp_path, monkeypatch, capsys):
    shards = [str(write_webdataset(tmp_path / f"{n:04d}.tar", range(5 * n, 5 * n + 5))) for n in range(2)]
    assert cli.main(["index", siglip.name, *shards, "--out", str(tmp_path / "index")]) == 0
    shards.append(str(write_webdataset(tmp_path / "0002.tar", range(10, 13))))
    assert cli.main(["index", *shards, "--out", str(tmp_path / "index")]) == 0
    assert "Encoding 3 images" in capsys.readouterr().out
    monkeypatch.setattr(opening, "load_dual_encoder", None)
    assert cli.main(["index", *shards, "--out", str(tmp_path / "index")]) == 0
    assert "is up to date" in capsys.readouterr().out


def test_a_split_is_chosen_by_name_and_stays_chosen(siglip, tmp_path):
    write_hub_parquet(tmp_path / "hub" / "train-00000-of-00001.parquet", range(6))
    write_hub_parquet(tmp_path / "hub" / "validation-00000-of-00001.parquet", range(6, 10))
    assert len(siglip.index(tmp_path / "hub", tmp_path / "index", splits=["validation"])) == 4
    assert len(siglip.index(tmp_path / "hub", tmp_path / "index")) == 4
    with pytest.raises(UserError, match="has no split 'test'"):
        siglip.index(tmp_path / "hub", tmp_path / "other", splits=["test"])


@pytest.mark.parametrize(("photos", "backed_up"), [(3, 3), (21, 40)])
def test_a_backup_beside_photos_is_no_shard(photos, backed_up, siglip, tmp_path):
    backup = write_tar(tmp_path / "photos" / "backup-001.tar", {f"{n}.jpg": jpeg(n) for n in range(backed_up)})
    for number in range(photos):
        (tmp_path / "photos" / f"{number}.jpg").write_bytes(jpeg(number))
    assert set(siglip.index(tmp_path / "photos", tmp_path / "index").names()) == {f"{n}.jpg" for n in range(photos)}
    assert len(siglip.index(backup, tmp_path / "backup")) == backed_up


def test_a_split_column_outranks_the_files_name(siglip, tmp_path):
    rows = [{"image": jpeg(seed), "split": "train" if seed else "test"} for seed in range(5)]
    source = write_parquet(tmp_path / "test-00000-of-00001.parquet", rows)
    assert list(siglip.index(source, tmp_path / "index", splits=["test"]).names()) == [f"{source.name}/0"]


def test_the_hubs_cache_has_links_to_files_without_names(siglip, tmp_path):
    blob = write_hub_parquet(tmp_path / "blobs" / "0a1b", range(4))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "train.parquet").symlink_to(blob)
    index = siglip.index(tmp_path / "snapshot" / "train.parquet", tmp_path / "index")
    assert index.still("train.parquet/2/2.jpg", 32).size == (32, 24)


def test_a_model_on_regions_reads_shards(siglip, tiny_model, tmp_path, capsys):
    source = write_hub_parquet(tmp_path / "all.parquet", range(20))
    data = vlp_jax.prepare(source, tmp_path / "data", detector=siglip.name, verbose=False)
    model = tiny_model("retrieval", {"data.path": str(data)})
    index = vlp_jax.load(model).index(tmp_path / "*.parquet", tmp_path / "index")
    np.testing.assert_allclose(index.vector(3), index.model.embed_images([jpeg(3)])[0], atol=1e-3)
    for name in (model, siglip.name):
        capsys.readouterr()
        assert cli.main(["predict", name, str(source), "--text", "a dog", "--json"]) == 0
        names = [row["image_id"] for row in json.loads(capsys.readouterr().out)]
        assert names == [f"{source}/{seed}/{seed}.jpg" for seed in range(20)]
