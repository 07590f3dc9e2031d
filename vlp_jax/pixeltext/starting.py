"""The sizes and tokeniser of a new run's towers: the starting model's, or from scratch those of the settings."""

from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.data.tokenizers.siglip import SiglipTokenizer
from vlp_jax.pixeltext.settings import TowerSettings
from vlp_jax.train.starting import heads_for, named_tokenizer, require_vocabulary_size, warn_of_other_sizes
from vlp_jax.weights.folder import ClipTokenizer, ModelCard
from vlp_jax.weights.sizes import warn_of_assumed_heads


def new_towers(settings: TowerSettings, pieces: int, grid: tuple[int, int] = (1, 1)) -> ClipConfig:
    """Return the config of a CLIP from scratch, for a vocabulary of so many `pieces`."""

    def tower(width: int) -> TowerConfig:
        return TowerConfig(width, settings.layers, heads_for(width, settings.heads), 4 * width)

    image = tower(settings.width or 768)
    text = tower(settings.width or 512)
    return ClipConfig(image, text, text.width, settings.patch_size, grid, pieces)


def tokenizer_of(name: str, card: ModelCard, named: str) -> ClipTokenizer:
    """Return the own tokeniser of the model `name`, or else the one that is `named` in config.tokenizer."""
    if card.clip_tokenizer:
        return card.clip_tokenizer
    config = CLIP.config_of(card)
    tokenizer_type: type[ClipTokenizer] = SiglipTokenizer if config.siglip else ClipPairs
    tokenizer = named_tokenizer(name, named, tokenizer_type)
    require_vocabulary_size(name, config.vocab_size, tokenizer)
    return tokenizer


def warn_of_kept_sizes(settings: TowerSettings, name: str, card: ModelCard, config: ClipConfig) -> None:
    """Warn if the starting model `name` has guessed sizes, or other ones than the settings ask for."""
    warn_of_assumed_heads(name, card)
    sizes = {key: getattr(config.image, key) for key in ("width", "layers", "heads")}
    warn_of_other_sizes(settings, name, sizes | {"patch_size": config.patch})
