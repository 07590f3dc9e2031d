"""The data kind of posts."""

import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.data_kind import RegionKind
from vlp_jax.data.demo import FEATURES
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.paths import picture_folder
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.posts.demo import POSTS, invent_splits
from vlp_jax.data.posts.post import REGIONS, SENTIMENTS, WITHOUT_REGIONS, Post, encode_posts, stored_posts
from vlp_jax.data.posts.reading import posts_by_split
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.store import Dataset, Payload, Split, StoredExample

_LABELS = {"aspects": "aspects", "opinions": "opinions", "sentiment": "a sentiment", "pair": "an adjective-noun pair"}


class PostKind(RegionKind):
    """Short texts with labels and an optional picture. An example is a picture with all the posts that share it."""

    name = "posts"
    contents = "posts"
    noun = "post"
    option_groups = (*RegionKind.option_groups, "no_images")
    implied_by = ("no_images",)
    version = 2
    needs_payload = False
    region_count = REGIONS
    config = "mabsa_pretrain"
    demo = POSTS
    demo_folder = "posts-1"

    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        splits = posts_by_split(source, images)
        entries = [entry for split, posts in splits.items() for entry in _entries(split, posts)]
        _log_labels([post for posts in splits.values() for post in posts])
        names = [entry.name for entry in entries if entry.has_image]
        return Annotations(entries, source.pictures or picture_folder(source.path, names, images))

    def copy_keys(self, entry: ImageEntry) -> list[Hashable]:
        return [unicodedata.normalize("NFKC", " ".join(post["words"])).casefold() for post in entry.posts]

    def count(self, entries: Sequence[ImageEntry]) -> int:
        return sum(len(entry.posts) for entry in entries)

    def config_for(self, dataset: Dataset, entries: Iterable[ImageEntry]) -> str:
        aspects = (aspect for entry in entries for post in entry.posts for aspect in post["aspects"] or ())
        return "mabsa_finetune" if any(aspect.polarity for aspect in aspects) else self.config

    def example(self, entry: ImageEntry, payload: Payload | None) -> StoredExample:
        return stored_posts(entry.name, payload, entry.captions, entry.posts)

    def write_demo(self, out: Path, path: str) -> None:
        self.write(out, FEATURES, invent_splits(), job=path)

    def has_labels(self, dataset: Dataset) -> bool:
        return any(label.scores for split in dataset.splits.values() for label in self.labels(split))

    def labels(self, split: Split) -> Iterator[Label]:
        for listing in split.listings():
            (posts,) = listing.details
            for post in posts:
                sentiment = post["sentiment"]
                yield Label(None if sentiment is None else {SENTIMENTS[sentiment]: 1.0})

    def row_fields(self, entry: ImageEntry, number: int) -> dict[str, Any]:
        post = entry.posts[number]
        if post["aspects"] is None:
            return {}
        aspects = [
            {"term": " ".join(post["words"][start:end]), "from": start, "to": end, "polarity": polarity}
            for start, end, polarity in post["aspects"]
        ]
        return {"aspects": aspects}

    def row_line(self, row: Mapping[str, Any]) -> str:
        aspects = "".join(f" [{aspect['term']}: {aspect['polarity']}]" for aspect in row.get("aspects", ()))
        return super().row_line(row) + aspects

    def split_line(self, split: Split) -> str:
        return f"{split.caption_count:7d} posts, {split.counts[WITHOUT_REGIONS]} without an image"


KIND = PostKind()


def _entries(split: str | None, posts: Sequence[Post]) -> list[ImageEntry]:
    """Return one entry for the posts of a split that share a picture. A picture may be in several splits."""
    groups: dict[tuple[str, bool], list[Post]] = {}
    for post in posts:
        groups.setdefault((post.image or post.name, bool(post.image)), []).append(post)
    return [
        ImageEntry(name, split, *encode_posts(name, group), has_image) for (name, has_image), group in groups.items()
    ]


def _log_labels(posts: Sequence[Post]) -> None:
    counts = {label: sum(getattr(post, field) is not None for post in posts) for field, label in _LABELS.items()}
    labelled = ", ".join(f"{count} with {label}" for label, count in counts.items() if count)
    log.info("Read %d posts: %s", len(posts), labelled or "none has a label")
