"""Equal captions on different images are never negatives, and are accepted by the figure that picks a checkpoint."""

import pickle

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.frames import Frames, frame_info
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance, shared_text_arrays
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.settings import Swap
from vlp_jax.recipes.lightningdot.objectives import ContrastiveMatching, Distiller
from vlp_jax.recipes.lightningdot.settings import Teacher
from vlp_jax.regiontext.mining import mine_negatives
from vlp_jax.regiontext.tasks import other_captions, other_images
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.recipe import Encoded
from vlp_jax.weights.convert import load_tokenizer

TEXTS = ["red ball", "blue ball", "a red tree", "the dog", "the cat sits", "cat", "a dog runs near the tree"]
SHOP = [[TEXTS[n % 7], TEXTS[n % 3]] for n in range(18)] + [["under a tree"], ["near", "Red  ball."]]
SAMPLERS = [
    ("uniter_pretrain", {"tasks": {"itm": 1}, "itm_neg_prob": 1}, []),
    ("uniter_retrieval", {"negative_size": 3}, [0]),
    ("uniter_retrieval", {"negative_size": 4, "hard_neg_size": 2, "examples_per_pack": 2}, [0, 5]),
    ("oscar_retrieval", {}, [0]),
]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes random images or clips with the given captions as both train and val, and returns the folder."""

    def make(captions, clips=False):
        rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("shop") / "set"
        example = stored_clip if clips else StoredExample

        def content():
            if clips:
                return Frames(rng.integers(256, size=(2, 8, 8, 3), dtype="u1"), 2.0, 0.0)
            count = rng.integers(1, 8)
            return Regions(rng.normal(size=(count, 20)), np.tile([0, 0, 1, 1], (count, 1)), np.eye(11)[:count])

        splits = {"train": [], "val": []}
        for split, examples in splits.items():
            for number, texts in enumerate(captions):
                name = f"{split}{number}"
                examples.append(example(name, content(), {f"{name}#{i}": text for i, text in enumerate(texts)}))
        features = frame_info(2, (8, 8)) if clips else FeatureInfo("random", 20, 11)
        kind_named("clips" if clips else "captions").write(out, features, splits)
        return str(out)

    return make


def truth(captions):
    """[captions, images]: whether the image has that caption, worked out from the strings."""
    plain = [[" ".join(text.lower().rstrip(".").split()) for text in own] for own in captions]
    return np.array([[text in other for other in plain] for own in plain for text in own])


def random_shop(seed):
    """Any mix of repeats. In some, one caption suits every image, or one image has every caption."""
    rng = np.random.default_rng(seed)
    captions = [["cat"], *(rng.choice(TEXTS[:5], rng.integers(1, 4)).tolist() for _ in range(rng.integers(1, 9)))]
    if seed % 2:
        captions = [[*own, "near"] for own in captions]
    if seed % 3 == 0:
        captions.append([text for own in captions for text in own])
    return captions


def test_equal_means_the_same_pieces_but_for_a_final_stop(write):
    texts = ["a red ball", " A  red ball !", "a red ball.", "a red ball?", "a red. ball", "a red ball runs", "red"]
    corpus, uncased = open_corpus(write([[text] for text in texts])), learn_word_pieces(texts)
    cased = WordPiece((*uncased.vocab, "A"), lowercase=False)

    def equal_to_first(tokenizer, longest):
        relevance = corpus.pairs("train", tokenizer, 9).relevance(tokenizer, longest)
        return np.flatnonzero(relevance.right(0, np.arange(len(texts)))).tolist()

    assert equal_to_first(uncased, 60) == [0, 1, 2]
    assert equal_to_first(cased, 60) == [0, 2]
    assert equal_to_first(uncased, 3) == [0, 1, 2, 3, 5]  # What is cut off cannot tell captions apart.


def test_the_originals_stores_are_indexed_too(golden):
    root = golden / "uniter" / "data"
    tokenizer = load_tokenizer(str(root / "vocab.txt"))
    pairs = open_corpus(str(root)).pairs("train", tokenizer, 100)
    owner, images = pairs.caption_images, np.arange(len(pairs.region_counts))
    first = np.array([pairs.pieces(caption)[0] for caption in range(len(owner))])
    expected = [[piece in first[owner == image] for image in images] for piece in first]
    relevance = pairs.relevance(tokenizer, 1)  # The captions' first pieces repeat.
    assert relevance.repeats
    np.testing.assert_array_equal(relevance.grid(np.arange(len(owner)), images), expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("name", "options", "positives"), SAMPLERS, ids=["itm", "rank", "hard", "oscar"])
def test_every_sampled_negative_is_wrong(tiny_recipe, write, seed, name, options, positives):
    captions = random_shop(seed)
    task = tiny_recipe(options | {"data.path": write(captions)}, name)[0].sources()[0].task
    examples = np.arange(len(task)).repeat(30)
    caption, image = task.choose(examples, np.random.default_rng(0))
    right = truth(captions)[caption, image].reshape(len(examples), -1)
    assert (right == np.isin(np.arange(right.shape[1]), positives)).all()
    in_a_worker = pickle.loads(pickle.dumps(task))
    np.testing.assert_equal(in_a_worker.choose(examples, np.random.default_rng(0)), (caption, image))


def test_redrawn_negatives_are_uniform_over_the_wrong_ones(tiny_recipe, write):
    task = tiny_recipe({"data.path": write(SHOP)}, "uniter_retrieval")[0].sources()[0].task
    rng, right = np.random.default_rng(0), truth(SHOP)
    for draw, wrong in ((other_images, ~right[8]), (other_captions, ~right[:, 8])):
        counts = np.bincount(draw(task, np.array([8]), 50_000, rng)[0], minlength=len(wrong))
        np.testing.assert_allclose(counts, 50_000 * wrong / wrong.sum(), rtol=0.1)


def test_the_recorded_shape_ignores_repeats_and_a_cursor_past_its_window_is_read(tiny_recipe, write):
    distinct = [[f"{text} {'abcdefghijklmnopqrst'[n]}" for text in own] for n, own in enumerate(SHOP)]
    repeated = [[f"a {text}" for text in own] for own in SHOP]
    tasks = [
        tiny_recipe({"data.path": write(captions), "negative_size": 9}, "uniter_retrieval")[0].sources()[0].task
        for captions in (distinct, repeated)
    ]
    assert [task.relevance.repeats for task in tasks] == [False, True]
    assert tasks[0].shape == tasks[1].shape and len(tasks[0]) == len(tasks[1])
    stream = PackStream(tasks[1], "", 0)
    assert stream.load(Cursor(0, 0, 999))["real"].any() and stream.after(Cursor(0, 0, 999)) == Cursor(1)


@pytest.mark.parametrize(
    "name", ["pretrain", "retrieval", "uniter_pretrain", "uniter_retrieval", "oscar_retrieval", "clip4mc"]
)
def test_data_without_a_wrong_pair_is_refused(tiny_recipe, write, name):
    path = write([["a dog", "the cat"], ["The cat.", "a  dog"], ["the cat", "a dog!"]], clips=name == "clip4mc")
    with pytest.raises(UserError, match=r"no negatives to learn from: all \w+ have the same captions"):
        tiny_recipe({"data.path": path}, name)[0].sources()


def step_of(task, streams, labels):
    """Three packs with random vectors, and the caption and image at each of their places."""
    stream, rng = PackStream(task, "", 0), np.random.default_rng(0)
    cursors = list(stream.first_epoch())[-3:]
    packs = [stream.load(cursor) for cursor in cursors]
    stacked = {name: np.stack([pack[name] for pack in packs]) for name in labels}
    vectors = {name: 0.3 * rng.normal(size=(*stacked[labels[0]].shape, 4)).astype(np.float32) for name in streams}
    return Encoded(vectors, stacked), [stream.plan(cursor).drawn for cursor in cursors]


def contrast(scores, right, own):
    """The summed loss of the rows `own`, each against the columns that are wrong for it."""
    counted = ~right[own] | (own[:, None] == np.arange(len(scores)))
    return np.sum(logsumexp(np.where(counted, scores[own], -np.inf), 1) - scores[own, own])


@pytest.mark.parametrize("hard", [0, 2])
def test_lightningdots_step_contrasts_only_wrong_pairs(tiny_recipe, write, hard):
    recipe, _ = tiny_recipe({"data.path": write(SHOP), "hard_negatives": hard}, "retrieval")
    labels = ("real", "image", "described", "caption_text", "image_texts")
    packs, drawn = step_of(recipe.sources()[0].task, ("text", "regions"), labels)
    caption, image = (np.concatenate([one[key].ravel() for one in drawn]) for key in ("item", "image"))
    text, regions = (packs.vectors[name][packs.labels["real"]] for name in ("text", "regions"))
    scores, right = text @ regions.T / recipe.model.config.temperature, truth(SHOP)[caption][:, image]
    own = np.arange(0, len(caption), 1 + hard)
    matching = ContrastiveMatching(recipe.model, group=1 + hard)
    total = sum(matching.compare({}, packs, number).terms["itm"].total for number in range(3))
    assert total == pytest.approx((contrast(scores, right, own) + contrast(scores.T, right.T, own)) / 2, rel=1e-4)


def test_the_teacher_ranks_no_equal_caption_of_another_image(tiny_recipe, write):
    recipe, _ = tiny_recipe({"data.path": write(SHOP), "examples_per_pack": 12, "hard_negatives": 0}, "retrieval")
    task, labels = recipe.sources()[0].task, ("real", "image", "described", "caption_text", "image_texts")
    packs, drawn = step_of(task, ("text", "regions"), labels)
    caption, image, size = drawn[0]["item"], drawn[0]["image"], packs.labels["real"].shape[1]
    teacher = packs.labels["teacher"] = np.random.default_rng(1).normal(size=(3, size, size)).astype(np.float32)
    distiller = Distiller(None, Teacher(weight=1, temperature=1, mean="row"))
    found = ContrastiveMatching(recipe.model, distiller=distiller).compare({}, packs, 0).terms["distillation"].total

    ranked = ~truth(SHOP)[caption][:, image].T | (image[:, None] == image)
    student = packs.vectors["regions"][0] @ packs.vectors["text"][0].T / recipe.model.config.temperature
    expected = 0
    for row, columns in enumerate(map(np.flatnonzero, ranked)):
        taught, learnt = log_softmax(teacher[0, row, columns]), log_softmax(student[row, columns])
        expected += np.exp(taught) @ (taught - learnt)
    assert not ranked.all() and found == pytest.approx(expected, rel=1e-4)


def test_clip4mcs_step_contrasts_only_wrong_pairs_and_swaps_to_them(tiny_recipe, write):
    recipe, _ = tiny_recipe({"data.path": write(SHOP, clips=True)}, "clip4mc")
    task, labels = recipe.sources()[0].task, ("clip", "caption_text", "image_texts", "entity_size")
    packs, drawn = step_of(task, ("text", "video"), (*labels, "swap_draw", "target_draw"))
    caption, real = np.concatenate([one["example"] for one in drawn]), packs.labels["clip"] > 0
    right, own = truth(SHOP)[caption][:, task.clips.caption_clips[caption]], np.arange(len(caption))
    scores, params = packs.vectors["text"][real] @ packs.vectors["video"][real].T, {"logit_scale": np.float32(0)}
    total = sum(VideoText(recipe.model).compare(params, packs, number).terms["video"].total for number in range(3))
    assert total == pytest.approx((contrast(scores, right, own) + contrast(scores.T, right.T, own)) / 2, rel=1e-4)

    swapped = VideoText(recipe.model, Swap(most=1)).compare(params, packs, 0)
    assert swapped.metrics["swapped"].compute() == 1
    assert swapped.terms["video"].compute() < 4  # A label that is left out of the softmax would cost 18.


def test_mining_looks_behind_the_equal_texts():
    owner = np.arange(400)
    angle = (owner // 100).astype(np.float32) ** 2 / 5  # Four products, each nearest to one other.
    vectors = np.column_stack([np.cos(angle), np.sin(angle)])
    relevance = Relevance.of(owner, 400, shared_text_arrays(owner // 100, owner, 400))
    table = mine_negatives(vectors, vectors, owner, relevance, 3, np.random.default_rng(0))
    assert (table // 100 == np.array([1, 0, 1, 2]).repeat(100)[:, None, None]).all()


def test_a_mined_table_with_equal_texts_is_mended(tiny_recipe, write):
    task = tiny_recipe({"data.path": write(SHOP), "hard_negatives": 2}, "retrieval")[0].sources()[0].task
    rng, owner = np.random.default_rng(0), task.pairs.caption_images
    images = (owner[:, None] + [3, 7]) % len(SHOP)
    table = np.stack([np.searchsorted(owner, images), images], 1)
    caption, image = task.with_mined(table).choose(np.arange(len(task)), rng)
    right = truth(SHOP)
    assert right[caption[:, :1], images].any()
    assert not right[caption[:, :1], image[:, 1:]].any() and not right[caption[:, 1:], image[:, :1]].any()


class Oracle:
    """A runner whose model knows which images have each caption, and nothing else."""

    def __init__(self, right):
        self.right, self.tables = right.astype(np.float32), {}

    def map(self, name, function, task):
        stream, images = PackStream(task, name, 0), np.eye(self.right.shape[1], dtype=np.float32)
        for plan in map(stream.plan, stream.first_epoch()):
            example = plan.drawn["example"]
            if name == "pair_scores":
                yield plan, self.right[plan.drawn["item"], plan.drawn["image"]]
            elif name == "videos":
                yield plan, np.stack([images[example]] * 2, 1)
            else:
                yield plan, (self.right if name.startswith("text") else images)[example]

    def outcome(self, name, loss, task, guesses):
        return {}

    def offer(self, table):
        self.tables[table.name] = [table.row(number) for number in range(table.examples)]


@pytest.mark.parametrize(
    ("name", "options", "prefix"),
    [
        *((name, {}, "") for name in ("pretrain", "retrieval", "uniter_retrieval", "oscar_retrieval", "clip4mc")),
        *((name, {"eval_candidates": 12}, "candidates/") for name in ("uniter_retrieval", "oscar_retrieval")),
    ],
)
def test_a_perfect_model_gets_100_on_the_figure_that_selects(tiny_recipe, write, name, options, prefix):
    for captions, accepting in ((SHOP, "equal_text/"), ([[text] for text in TEXTS], "")):
        recipe, _ = tiny_recipe(options | {"data.path": write(captions, clips=name == "clip4mc")}, name)
        oracle = Oracle(truth(captions))
        figures = recipe.evaluator("val", selecting=True)(oracle)
        assert recipe.score == f"{prefix}{accepting}mean_recall"
        assert figures[recipe.score] == 100 > figures[f"{prefix}{accepting}chance_mean_recall"]
        assert (figures[f"{prefix}mean_recall"] < 100) == ("equal_text/" in recipe.table({"val": figures}))
        assert oracle.tables and {row["rank"] for rows in oracle.tables.values() for row in rows} == {1}


@pytest.mark.slow
def test_uniters_chance_levels_are_what_a_blank_model_gets(tiny_recipe, random_weights):
    tasks = {"mlm": 1, "mrfr": 1, "mrckl": 1, "mrm_nce": 1}
    for shares in ({"itm": 1}, tasks):
        recipe, _ = tiny_recipe({"tasks": shares, "itm_ot_lambda": 0, "neg_size": 3}, "uniter_pretrain")
        blank = {path: np.zeros_like(weight) for path, weight in random_weights(recipe.model).items()}
        evaluate, runner = recipe.evaluator("val", selecting=True), PackRunner(make_mesh(1))
        if "itm" in shares:
            answers = (blank | {"itm_head/bias": np.eye(2, dtype=np.float32)[label]} for label in (0, 1))
            runs = [evaluate(runner.using(weights)) for weights in answers]
            assert runs[0]["itm/chance_acc"] == pytest.approx(max(figures["itm/acc"] for figures in runs))
        else:
            figures = evaluate(runner.using(blank))
            for prefix in ("", *(f"{name}/" for name in tasks)):
                assert figures[f"{prefix}chance_loss"] == pytest.approx(figures[f"{prefix}loss"], rel=1e-5)
