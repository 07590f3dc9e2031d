"""Posts as the entries that a data set is built from, and data sets of posts that have no pictures."""

import dataclasses
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.entries import Annotations, Entry
from vlp_jax.data.annotations.fields import Columns
from vlp_jax.data.posts.post import Post
from vlp_jax.data.posts.prepared import stored
from vlp_jax.data.posts.reading import picture_folder, read_splits
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import Dataset
from vlp_jax.prepare.build import Source, divide, refuse_early, write_part
from vlp_jax.prepare.settings import WHOLE, Part, SplitSettings

_LABELS = {"aspects": "aspects", "opinions": "opinions", "sentiment": "a sentiment", "pair": "an adjective-noun pair"}
_NO_IMAGES = Source(FeatureInfo("no images", 0, 0), lambda names: (), origin="", pictures=None, activity="Writing")


def read_post_annotations(path: Path, images: Path | None, columns: Columns, encoding: str | None) -> Annotations:
    """The posts of one split that share a picture make one entry. A picture may be in several splits."""
    splits, entries = read_splits(path, images, columns, encoding), []
    for split, posts in splits.items():
        groups: dict[tuple[str, bool], list[Post]] = {}
        for post in posts:
            groups.setdefault((post.image or post.name, bool(post.image)), []).append(post)
        entries += [Entry(name, split, *stored(name, group), pictured) for (name, pictured), group in groups.items()]
    everything = [post for posts in splits.values() for post in posts]
    counts = {label: sum(getattr(post, key) is not None for post in everything) for key, label in _LABELS.items()}
    labelled = ", ".join(f"{count} with {label}" for label, count in counts.items() if count)
    log.info("Read %d posts: %s", len(everything), labelled or "none has a label")
    return Annotations(entries, picture_folder(path, [entry.name for entry in entries if entry.has_image], images))


def prepare_bare_posts(
    annotations: Annotations, out: Path, splitting: SplitSettings, part: Part = WHOLE
) -> Dataset | None:
    """The words and labels alone. No detector is loaded."""
    refuse_early(out, part)
    entries = [dataclasses.replace(entry, has_image=False) for entry in annotations.entries]
    return write_part(divide([], entries, splitting), {}, _NO_IMAGES, out, part)


def has_polarities(annotations: Annotations) -> bool:
    """Whether there is something to fine-tune on."""
    return any(span.polarity for entry in annotations.entries for post in entry.posts for span in post["aspects"] or ())
