import csv
import io
import json
import pickle
import random
import shutil

import numpy as np
import pytest

from vlp_jax.data.corpus import PreparedCorpus
from vlp_jax.data.formats.opening import detect_kind, open_source
from vlp_jax.data.posts import demo
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.post import POLARITIES, SENTIMENTS, Post, Span, word_spans
from vlp_jax.data.posts.reading import read_posts
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError

WORDS = ["Oslo", "café", "勃", "👩‍🎨", ",", ";", '"', "#", "7", "https://t.co/a1"]


@pytest.fixture
def original(golden, tmp_path):
    """A copy of the original's layouts, to be changed."""
    return shutil.copytree(golden / "mabsa" / "data", tmp_path / "data")


@pytest.fixture(scope="module")
def expected(golden):
    return json.loads((golden / "mabsa" / "data" / "expected_examples.json").read_text())


@pytest.fixture
def read(tmp_path):
    def read_as(contents, encoding="utf-8"):
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (tmp_path / "posts.txt").write_bytes(text.encode(encoding))
        return read_posts(tmp_path / "posts.txt")

    return read_as


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def cut(text):
    return [text[start:end] for start, end in word_spans(text)]


def test_mvsa_gives_the_examples_of_the_original(original, expected):
    posts = open_posts(str(original / "MVSA_info.json"))
    assert posts.splits == ["train"]
    train = pickle.loads(pickle.dumps(posts.split("train")))
    for number, (post, example) in enumerate(zip(train, expected["mvsa"], strict=True)):
        assert example == {
            "sentence": " ".join(post.words),
            "ANP_words": post.pair,
            "sentiment": post.sentiment,
            "aspect_spans": [[span.start, span.end - 1] for span in post.aspects],
            "opinion_spans": [[span.start, span.end - 1] for span in post.opinions],
            "image_id": post.image,
            "gt": None,
        }
        regions = train.regions(number)
        for part, rows in {"_att": regions.features_RD, "_cls_again": regions.class_probs_RC}.items():
            with np.load(original / "mvsa" / "photo_region" / part / f"{post.image}.npz") as file:
                np.testing.assert_array_equal(rows, file["feat"][:36])


@pytest.mark.parametrize("source", ["twitter_info.json", "twitter"])
@pytest.mark.parametrize(("ours", "theirs"), [("train", "train"), ("val", "dev"), ("test", "test")])
def test_twitter_gives_the_examples_of_the_original(original, expected, source, ours, theirs):
    split = open_posts(str(original / source)).split(ours)
    assert split.region_counts.tolist() == [36] * len(split)
    for number, (post, example) in enumerate(zip(split, expected[f"twitter_{theirs}"], strict=True)):
        assert example == {
            "sentence": " ".join(post.words),
            "aesc_spans": [list(span) for span in post.aspects],
            "image_id": post.image,
            "gt": [[" ".join(post.words[span.start : span.end]), span.polarity] for span in post.aspects],
        }
        with np.load(original / "twitter" / "region_box" / theirs / "_att" / f"{post.image[:-4]}.npz") as file:
            np.testing.assert_array_equal(split.regions(number).features_RD, file["feat"][:36])


def test_text_is_read_without_the_regions_and_keeps_its_fingerprint(original):
    before = open_posts(str(original / "twitter_info.json")).split("train")
    shutil.rmtree(original / "twitter" / "region_box")
    folder, info = (open_posts(str(original / name)) for name in ("twitter", "twitter_info.json"))
    assert folder.features is None and not folder.split("train").region_counts.any()
    assert list(info.split("train")) == list(before) and folder.split("train").fingerprint == before.fingerprint
    with pytest.raises(UserError, match="Correct img_region_dir"):
        _ = info.features


def test_fewer_regions_and_missing_files_are_counted(original, messages):
    folder = original / "twitter" / "region_box" / "train" / "_att"
    np.savez(folder / "93670.npz", feat=np.ones((5, 2048), np.float32))
    np.savez(folder / "20183.npz", feat=np.ones((50, 2048), np.float32))
    (folder / "train_1.a.npz").unlink()
    train = open_posts(str(original / "twitter_info.json")).split("train")
    assert train.region_counts.tolist() == [5, 0, 36, 36, 36, 36]
    assert [len(train.regions(number)) for number in (0, 2)] == [5, 36]
    assert "1 of the 6 posts of train have no regions" in messages.text
    (folder / "93670.npz").write_text("cut off")
    with pytest.raises(UserError, match=r"93670\.npz cannot be used"):
        train.regions(0)


def test_mvsa_does_not_need_the_excluded_ids(original):
    before = list(open_posts(str(original / "MVSA_info.json")).split("train"))
    edit(original / "mvsa" / "sentiment.json", lambda labels: [labels.pop(name) for name in ("3151", "3910", "5995")])
    assert list(open_posts(str(original / "MVSA_info.json")).split("train")) == before


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("mvsa/mvsa_photo_path.json", lambda v: v["images"].pop(), "path.json has 5 images for 6 posts"),
        (
            "mvsa/aspect_spans.json",
            lambda v: v["2500"].update(aspect_spans=[[2, 3]]),
            "spans.json, post 2500: the span",
        ),
        ("mvsa/sentiment.json", lambda v: v.update({"2500": 3}), "sentiment.json, post 2500: the sentiment is '3'"),
        ("mvsa/sentiment.json", lambda v: v.pop("2500"), "has 6 images for 5 posts"),
        ("MVSA_info.json", lambda v: v.update(text_dir="gone"), "text_dir is gone, which does not exist"),
    ],
)
def test_a_fault_in_mvsa_is_named(original, file, change, message):
    edit(original / file, change)
    with pytest.raises(UserError, match=message):
        open_posts(str(original / "MVSA_info.json"))


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "does not exist"), ("mvsa", "holds no posts"), ("twitter/dev.json", "vlp-jax prepare")],
)
def test_what_is_no_data_set_is_refused(original, path, message):
    with pytest.raises(UserError, match=message):
        open_posts(str(original / path))


def test_mvsa_single_counts_from_positive(tmp_path):
    records = [{"id": str(code), "text": "So #glad", "emotion_label": code} for code in range(3)]
    (tmp_path / "train.json").write_text(json.dumps(records))
    posts = open_posts(str(tmp_path))
    assert [SENTIMENTS[post.sentiment] for post in posts.split("train")] == ["positive", "neutral", "negative"]
    assert posts.features is None


def test_the_demo_is_consistent_and_no_corpus_of_captions():
    posts = open_posts(demo.POSTS)
    val = posts.split("val")
    assert 0 < (val.region_counts == 0).sum() < len(val)
    for number, post in enumerate(val):
        assert all(0 <= span.start < span.end <= len(post.words) for span in post.aspects + post.opinions)
        assert val.region_counts[number] == (len(val.regions(number)) if post.image else 0)
    with pytest.raises(UserError, match="without an image"):
        PreparedCorpus(Dataset(posts.root))


def test_words_are_cut_as_in_twitter_2015():
    assert cut("@jo's 2.5 (https://t.co/a1). 🇳🇴🇳🇴") == [
        *("@", "jo", "'", "s", "2", ".", "5", "(", "https://t.co/a1", ")", ".", "🇳🇴", "🇳🇴")
    ]


def test_words_of_any_text_are_in_order_and_lose_no_letter():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices([*WORDS, " ", "\n", "_", "\u0301", "\u200d", "www.", "🇳"], k=rng.randrange(12)))
        ends = [end for span in word_spans(text) for end in span]
        assert ends == sorted(ends) and all(word.split() == [word] for word in cut(text))
        assert [*filter(str.isalnum, "".join(cut(text)))] == [*filter(str.isalnum, text)]


def random_post(rng, name, raw):
    """A post, and the record that should give it."""
    words = rng.choices(WORDS, k=rng.randint(1, 9))
    ends = [sorted(rng.sample(range(len(words) + 1), 2)) for _ in range(rng.randrange(3))]
    aspects = tuple(Span(start, end, rng.choice(POLARITIES)) for start, end in ends)
    text, sentiment = " ".join(words), rng.randrange(3)

    def position(span):
        if not raw:
            return {"from": span.start, "to": span.end}
        return {"from": len(" ".join([*words[: span.start], ""])), "to": len(" ".join(words[: span.end]))}

    record = {"ID": name, "Sentiment": SENTIMENTS[sentiment].title()} | ({"Text": text} if raw else {"Words": words})
    record |= {"Aspects": [position(span) | {"polarity": span.polarity} for span in aspects], "ANP": "calm_sea"}
    return Post(name, tuple(words), None, aspects, None, sentiment, "calm sea", text if raw else None), record


@pytest.mark.parametrize("form", ["list", "lines", ",", ";", "\t"])
@pytest.mark.parametrize("seed", range(4))
def test_posts_come_back_however_they_are_saved(read, form, seed):
    rng = random.Random(seed)
    posts, records = zip(*(random_post(rng, str(number), raw=seed % 2) for number in range(20)), strict=True)
    if form == "list":
        text = json.dumps(records, indent=1)
    elif form == "lines":
        text = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    else:
        file = io.StringIO()
        csv.writer(file, delimiter=form).writerows([["My posts"], [], records[0], *(r.values() for r in records), []])
        text = file.getvalue()
    assert read(text, rng.choice(["utf-8", "utf-8-sig", "utf-16"])) == list(posts)


def test_any_record_is_refused_or_has_its_spans_in_range(read):
    rng, outcomes = random.Random(0), set()
    values = [None, "", "Oslo", -1, 0, 1, 2, 4, 1.5, True, [], ["Oslo"], {}, "POS", [[0, 1]], "[", float("inf")]
    for _ in range(400):
        span = {key: rng.choice(values) for key in rng.sample(["from", "to", "term", "polarity"], rng.randrange(4))}
        record = rng.choice([{"words": ["Oslo", "!"]}, {"text": "Oslo !"}]) | {"aspects": [span]}
        record[rng.choice(["words", "text", "id", "image", "opinions", "sentiment", "anp"])] = rng.choice(values)
        try:
            (post,) = read([record])
        except UserError as error:
            assert "posts.txt" in str(error)
            outcomes.add("refused")
        else:
            assert all(0 <= start < end <= len(post.words) for start, end, _ in post.aspects or ())
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"aspects": [{"from": 2, "to": 4}]}, "outside the post's 3 words"),
        ({"opinions": [{"from": 1, "to": 1}]}, "is empty"),
        ({"aspects": [{"from": 0, "to": 1, "term": ["no"]}]}, "but its term is 'no'"),
        ({"aspects": ["Oslo"]}, "occurs 2 times"),
        ({"aspects": [{"from": 0, "to": 1, "polarity": "good"}]}, "not a polarity"),
        ({"sentiment": 1}, "Write positive, neutral or negative"),
        ({"words": None, "text": "Oslo", "aspects": [{"from": 0, "to": 2}]}, "whole words"),
        ({"words": ["a"] * 501}, "the limit is 500"),
        ({"words": None, "text": "www." * 10**6}, "the limit is 10,000"),
    ],
)
def test_a_fault_names_the_file_and_the_post(read, fields, message):
    with pytest.raises(UserError, match=rf"posts\.txt, record 2: post p7: .*{message}"):
        read([{"words": ["Hi"]}, {"id": "p7", "words": ["Oslo", "no", "Oslo"]} | fields])


def test_unknown_labels_differ_from_empty_ones(read):
    records = [{"aspects": [], "opinions": [{"term": []}]}, {"aspects": "N/A", "sentiment": "NA", "anp": "n/a"}]
    posts = read([{"text": "Hi"} | record for record in records])
    assert [(p.aspects, p.opinions, p.sentiment, p.pair) for p in posts] == [((), None, None, None), (None,) * 4]


def test_given_words_stay_whole(read):
    (post,) = read([{"words": ["New York", "</s>", "<<POS>>"], "aspects": [{"from": 1, "to": 2}]}])
    assert (post.words, post.aspects) == (("New York", "</s>", "<<POS>>"), (Span(1, 2),))


@pytest.mark.parametrize(
    ("text", "posts"),
    [
        ('[{"words": ["Hi"], "image_id": "1.jpg"}]', True),
        ("Export\n\nText;Sentiment\nHi;neutral\n", True),
        ("image,text\na.jpg,A dog\n", False),
        ('{"image": "a.jpg", "caption": "A dog.", "sentiment": "neutral"}', False),
    ],
)
def test_posts_are_told_from_captions(tmp_path, text, posts):
    (tmp_path / "file").write_text(text)
    assert detect_kind(open_source(tmp_path / "file")) == ("posts" if posts else "captions")
