"""Posts as the entries that a data set is built from."""

from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.folder import picture_folder
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.posts.post import Post, stored
from vlp_jax.data.posts.reading import posts_by_split

_LABELS = {"aspects": "aspects", "opinions": "opinions", "sentiment": "a sentiment", "pair": "an adjective-noun pair"}


def read_post_annotations(source: RecordSource, images: Path | None) -> Annotations:
    """Returns one entry for the posts of a split that share a picture. A picture may be in several splits."""
    splits, entries = posts_by_split(source, images), []
    for split, posts in splits.items():
        groups: dict[tuple[str, bool], list[Post]] = {}
        for post in posts:
            groups.setdefault((post.image or post.name, bool(post.image)), []).append(post)
        entries += [
            ImageEntry(name, split, *stored(name, group), pictured) for (name, pictured), group in groups.items()
        ]
    everything = [post for posts in splits.values() for post in posts]
    counts = {label: sum(getattr(post, key) is not None for post in everything) for key, label in _LABELS.items()}
    labelled = ", ".join(f"{count} with {label}" for label, count in counts.items() if count)
    log.info("Read %d posts: %s", len(everything), labelled or "none has a label")
    names = [entry.name for entry in entries if entry.has_image]
    return Annotations(entries, picture_folder(source.path, names, images))
