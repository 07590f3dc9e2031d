"""Validation splits that are drawn from train when a data set is opened."""

import pickle

import numpy as np
import pytest

from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.frames import ClipSpan, Frames, frame_info
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.idioms.idiom import Context, Idiom, write_idioms
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.posts.opening import splits_with_validation
from vlp_jax.data.posts.post import Post, Posts
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.tokenizers.clip_pairs import learn_clip_pairs
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError

TOKENIZER = learn_word_pieces([f"thing {number} a b" for number in range(60)] * 2)


def written(folder, kind, features, examples):
    return str(kind_named(kind).write(folder / "data", features, {"train": examples}).root)


def photos(folder, contents):
    """Image N has the caption "thing N", one or two times, and features that are all `contents[N]`."""

    def image(number, content):
        regions = Regions(np.full((1 + content % 3, 4), content), np.zeros((1 + content % 3, 4)))
        return StoredExample(str(number), regions, {f"{number}#{n}": f"thing {number}" for n in range(1 + number % 2)})

    return written(folder, "captions", FeatureInfo("mine", 4, 0), [image(*pair) for pair in enumerate(contents)])


@pytest.mark.parametrize("seed", range(3))
def test_images_keep_their_captions_and_their_copies(tmp_path, seed):
    contents = np.random.default_rng(seed).integers(30, size=60).tolist()
    corpus, names = open_corpus(photos(tmp_path, contents), 0.2), {}
    assert corpus.splits == ["train", "val"]
    for split in corpus.splits:
        pairs = pickle.loads(pickle.dumps(corpus.pairs(split, TOKENIZER, 2)))
        names[split] = list(map(int, pairs.image_names()))
        for caption, ((_, text), image) in enumerate(zip(pairs.captions(), pairs.caption_images, strict=True)):
            assert text == TOKENIZER.decode(pairs.pieces(caption)) == f"thing {names[split][image]}"
            assert len(pairs.pieces(caption)) == pairs.caption_lengths[caption]
            assert len(pairs.regions(image)) == pairs.region_counts[image]
            assert pairs.regions(image).features_RD[0, 0] == contents[names[split][image]]
    assert sorted(names["train"] + names["val"]) == list(range(60)) and 9 <= len(names["val"]) <= 12
    assert not {contents[name] for name in names["train"]} & {contents[name] for name in names["val"]}


def test_nothing_is_drawn_unasked_and_copies_alone_are_refused(tmp_path):
    path = photos(tmp_path, [1, 1, 1])
    assert open_corpus(path).splits == ["train"]
    with pytest.raises(UserError, match="too few different images"):
        open_corpus(path, 0.5).pairs("train", TOKENIZER, 2)


def test_the_clips_of_a_video_stay_together(tmp_path):
    def clip(number):
        name = str(ClipSpan(f"{number // 4}.mp4", number, number + 1))
        return stored_clip(name, Frames(np.full((2, 8, 8, 3), number, np.uint8), 1), {name: f"thing {number}"})

    path = written(tmp_path, "clips", frame_info(2, (8, 8)), list(map(clip, range(40))))
    data = open_clips(path, None, held_out=0.2)
    tokenizer, videos = learn_clip_pairs(["thing"]), {}
    for split in ("train", "val"):
        clips = data.split(split)
        spans, ids_NL = list(map(ClipSpan.of, clips.names())), clips.tokens(tokenizer, 16)["ids"]
        videos[split] = {span.video for span in spans}
        for text, ids, clip in zip(clips.texts(tokenizer), ids_NL, clips.caption_clips, strict=True):
            assert text == f"thing {spans[clip].start:.0f}" and clips.frames(clip, 1).max() == spans[clip].start
            assert tokenizer.decode(ids.tolist()).replace(" ", "") == text.replace(" ", "")
    assert (len(videos["train"]), len(videos["val"])) == (8, 2)


def test_labelled_idioms_are_held_out_with_their_passages(tmp_path):
    def idiom(number):
        text, labels = f"thing {number}", {"sentiment": 0} if number % 2 else {}
        return Idiom(text, number, labels), [Context(f"{number}.{n}", "a ", text, " b") for n in range(2)]

    root = write_idioms("slide", {"train": list(map(idiom, range(40)))}, tmp_path / "data").root
    data = open_idioms(str(root), held_out=0.25)
    assert [bool(one.labels) for one in data.members("val")] == [True] * 5 and len(data.members("train")) == 35
    for split in ("train", "val"):
        uses, members = data.uses(split, TOKENIZER), data.members(split)
        assert len(uses["idiom"]) == 2 * len(members)
        for start, width, place in zip(uses["start"] + uses["left"], uses["width"], uses["idiom"], strict=True):
            assert TOKENIZER.decode(uses["pieces"][start : start + width]) == members[place].text


class Retweets(Posts):
    """Each text is there twice."""

    fingerprint, region_counts, regions, splits = "retweets", np.zeros(100, int), None, ("train",)

    def __len__(self):
        return 100

    def post(self, number):
        return Post(str(number), ("soup", str(number // 2)))

    def split(self, name):
        return self


def test_a_held_out_post_takes_its_copies():
    texts = {split: [post.words for post in posts] for split, posts in splits_with_validation(Retweets(), 0.1).items()}
    assert (len(texts["train"]), len(texts["val"])) == (90, 10) and not set(texts["train"]) & set(texts["val"])


def test_another_data_set_may_not_train_on_the_drawn_images(tmp_path):
    main = open_corpus(photos(tmp_path / "main", range(20)), 0.2)
    main.require_unseen_by(open_corpus(photos(tmp_path / "same names", range(30, 50))), TOKENIZER)
    with pytest.raises(UserError, match="trains on images that are drawn"):
        main.require_unseen_by(open_corpus(photos(tmp_path / "same images", range(20))), TOKENIZER)
