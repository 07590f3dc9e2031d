"""UNITER's recipes that pick an answer to a question, or a class for a text with one or two pictures."""

import dataclasses

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.answer_heads import PAIRED_HEADS, AnswerHead, with_third_type
from vlp_jax.backbones.uniter.model import UniterConfig, UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.uniter.settings import UniterClassifySettings, UniterVqaSettings
from vlp_jax.regiontext.answering.answers import SplitAnswers
from vlp_jax.regiontext.answering.exemplars import with_exemplars
from vlp_jax.regiontext.answering.recipe import AnswerRecipe
from vlp_jax.regiontext.answering.starting import with_earlier_answers, with_pooling_block
from vlp_jax.regiontext.answering.tasks import Reading
from vlp_jax.regiontext.packs import BOTH, View
from vlp_jax.regiontext.recipe import open_mixture, regions_to_read
from vlp_jax.train.starting import checked_weights, choose_word_pieces, fit_bert, new_model, open_start
from vlp_jax.weights.folder import Model, ModelCard

_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "answer_head": ("answer_head/",),
    "feature_projection": ("trunk/regions/features/", "trunk/regions/mask"),
}


class UniterVqa(AnswerRecipe):
    """Visual question answering, as a choice from a list of answers."""

    settings_type = UniterVqaSettings
    families = (UNITER, BERT)
    unused = ("trunk/regions/mask",)

    @classmethod
    def starting_model(cls, settings: UniterVqaSettings) -> Model:
        corpora = open_mixture(settings)
        corpus = corpora[settings.data.name]
        start = open_start(settings.init, cls.families, corpora.values())
        earlier = start.config_as(UNITER)
        tokenizer = choose_word_pieces(start, settings.tokenizer, corpus)
        answering = cls.new_answering(settings, corpora, tokenizer, earlier)

        head, picture_types = cls.choose_head(settings, earlier, corpus, tokenizer)
        trunk, weights = fit_bert(start, settings.model, len(tokenizer)), start.weights
        if picture_types:
            trunk, weights = with_third_type(trunk, weights)
        if earlier and earlier.answering and earlier.answer_head == head:
            weights = with_earlier_answers(weights, earlier.answering.answers, answering.answers)
        else:
            weights = {path: weight for path, weight in weights.items() if not path.startswith("answer_head/")}

        config = UniterConfig(
            trunk,
            corpus.features.width,
            corpus.features.classes,
            max_regions=regions_to_read(
                corpus.features, settings.data.max_bb, earlier.max_regions if earlier else None
            ),
            answering=answering,
            answer_head=head,
            picture_types=picture_types,
        )
        model, fitted = UniterWithHeads(config), dataclasses.replace(start, weights=weights)
        weights = checked_weights(
            fitted, model, corpus.root, corpus.features, parts=_PARTS, reinit=settings.model.reinit, unused=cls.unused
        )
        weights = with_pooling_block(model, weights, start, settings)
        config, weights = with_exemplars(model, weights, start, reading_of(config), settings, corpus, tokenizer)
        return new_model(UNITER, config, weights, tokenizer, corpus.features)

    @classmethod
    def choose_head(
        cls, settings: UniterVqaSettings, earlier: UniterConfig | None, corpus: Corpus, tokenizer: TextTokenizer
    ) -> tuple[AnswerHead, bool]:
        """Return a new model's head, and whether a second picture gets a token type of its own."""
        return "mlp", False

    def __init__(self, settings: UniterVqaSettings, card: ModelCard) -> None:
        config = UNITER.config_of(card)
        if not config.answering:
            raise UserError(f"{settings.init} has no head that picks answers. Train {settings.recipe} from it first.")
        model = UniterWithHeads(config, settings.model.dropout, activation_dtype(settings.precision))
        super().__init__(settings, card, model, reading_of(config))


class UniterClassify(UniterVqa):
    """The classification of a text with one picture, as in SNLI-VE, or with two, as in NLVR2."""

    settings_type = UniterClassifySettings
    answer_task = "classify"
    prepare_arguments = "labels.csv --images photos/ --label-column label"

    @classmethod
    def choose_head(
        cls, settings: UniterVqaSettings, earlier: UniterConfig | None, corpus: Corpus, tokenizer: TextTokenizer
    ) -> tuple[AnswerHead, bool]:
        assert isinstance(settings, UniterClassifySettings)
        splits = (SplitAnswers(corpus.pairs(split, tokenizer, 1)) for split in corpus.splits)
        has_pairs = any((answers.second_images >= 0).any() for answers in splits)
        head = settings.model.head
        if settings.inputs == "text" or (head == "auto" and not has_pairs):
            head = "mlp"
        elif not has_pairs and head != "mlp":
            raise UserError(f"config.model.head={head} reads two pictures, and each text has one. Set it to auto.")
        elif head == "auto":
            head = earlier.answer_head if earlier and earlier.answer_head != "mlp" else "paired_attention"
        return head, settings.model.picture_types and head != "mlp"


def reading_of(config: UniterConfig) -> Reading:
    """Return how a UNITER that picks answers reads a question."""
    assert config.answering
    joint = ("text",) if config.answering.inputs == "text" else BOTH
    view = View(joint=joint, padded=config.answer_head == "paired_attention")
    if config.answer_head in PAIRED_HEADS:
        return Reading(view, config.trunk.positions, "paired")
    return Reading(view, config.trunk.positions, "triplet" if config.answer_head == "triplet" else "one")
