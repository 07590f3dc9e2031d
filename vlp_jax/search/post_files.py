"""The posts that a command line names, with their images: files of posts and data sets."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.folder import IMAGE_FILE
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.post import Post, Posts
from vlp_jax.data.posts.reading import holds_posts, picture_files, read_posts
from vlp_jax.errors import UserError
from vlp_jax.search.aspects import AspectModel
from vlp_jax.search.loaded import Picture, UnreadablePictureError

Posted = tuple[Post, Picture | None]


def posts_in(model: AspectModel, source: str, splits: Sequence[str], images: Path | None) -> Iterator[Posted]:
    """The source is opened and checked at once, and its images are read as they are needed."""
    path = Path(source).expanduser()
    if IMAGE_FILE.search(source):
        raise UserError(f'{source} is a picture, and this model reads posts. Give --text "..." --image {source}.')
    if path.is_file() and (holds_posts(path) or b"_dir" not in path.read_bytes()[:2000]):  # An info file has such keys.
        if splits:
            raise UserError(f"{source} is one file, and only a data set has splits. Leave out --split.")
        posts = read_posts(path, images)
        return _with_photos(model, posts, picture_files(posts, path, images))
    if images:
        raise UserError(f"--images goes with a file of posts, and {source} is a data set. Name one of its files.")
    data = open_posts(source)
    parts = [data.split(name) for name in splits or data.splits]
    if model.reads_images and data.features:
        model.check_features(data.features)
    return (one for part in parts for one in _with_regions(part, model.reads_images))


def _with_regions(posts: Posts, images: bool) -> Iterator[Posted]:
    counts = posts.region_counts if images else [0] * len(posts)
    for number, count in enumerate(counts):
        yield posts.post(number), posts.regions(number, class_probs=False) if count else None


def _with_photos(model: AspectModel, posts: Sequence[Post], photos: Sequence[Path | None]) -> Iterator[Posted]:
    """A missing or bad photo does not stop a file."""
    missing = [post.image for post, photo in zip(posts, photos, strict=True) if post.image and not photo]
    if model.reads_images and missing:
        log.warning(f"{len(missing):,} posts are read without their photos, such as {missing[0]}. See --images.")
    for post, photo in zip(posts, photos, strict=True):
        picture = None
        try:
            picture = model.picture(photo) if photo and model.reads_images else None
        except UnreadablePictureError as error:
            log.warning(f"Post {post.name} is read without {photo}: {error.__cause__}.")
        yield post, picture
