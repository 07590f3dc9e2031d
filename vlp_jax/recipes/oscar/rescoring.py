"""The fitting of a captioner's rescorer, which tells how well each finished beam suits the image.

A captioner that has seen few captions finds a good one among its beams far more often than it ranks that one first.
The rescorer is a `Shortcut` that reads only which common word pieces a caption has, so training does not outdate it.

N counts captions, M images, W the common pieces, and F is the width of a feature.
"""

import numpy as np

from vlp_jax.data.captions.pairs import Pairs, PairsPart
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.nn.shortcut import SUMMARY_LENGTH, ShortcutConfig
from vlp_jax.regiontext.linear_maps import canonical_maps
from vlp_jax.regiontext.shortcut import IMAGES_TO_FIT_ON, map_weights, of_first_host, untaught_config
from vlp_jax.weights.tables import Weights

_RIDGE = 100  # Beams differ in few words, and a rare word's vector is mostly noise, so this is more than in retrieval.


def fit_rescorer(training: Pairs, features: FeatureInfo) -> tuple[ShortcutConfig | None, Weights]:
    """Return a rescorer's config and weights, by CCA on the training pairs. Without any words, there is none."""
    pairs = PairsPart(training, training.captioned_sample(IMAGES_TO_FIT_ON))
    config = untaught_config(pairs, features)
    if not config.pieces:
        return None, {}
    captions, images = range(len(pairs.caption_images)), range(len(pairs.region_counts))
    has_piece_NW = np.array([np.isin(config.pieces, pairs.pieces(caption)) for caption in captions], np.float32)
    read = None if config.pools_regions else 1
    image_MF = np.array([pairs.regions(m, class_probs=False).features_RD[:read].sum(0, np.float32) for m in images])
    text_NW, image_MF = (SUMMARY_LENGTH * unit_vectors(rows) for rows in (has_piece_NW, image_MF))
    maps = canonical_maps(text_NW, image_MF, pairs.caption_images, config.width, _RIDGE)
    return config, of_first_host(map_weights("rescorer", maps))
