"""The posts that a command line names, with their images: files of posts and data sets."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.entries import split_name
from vlp_jax.data.annotations.folder import IMAGE_FILE
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import is_info_file, open_posts
from vlp_jax.data.posts.post import Post, Posts
from vlp_jax.data.posts.reading import picture_files, read_posts
from vlp_jax.data.posts.region_folder import FEATURES, RegionFolder
from vlp_jax.errors import UserError
from vlp_jax.search.aspects import AspectModel
from vlp_jax.search.loaded import Picture, UnreadablePictureError

Posted = tuple[Post, Picture | None]


@dataclasses.dataclass(frozen=True)
class PostReader:
    model: AspectModel
    splits: Sequence[str]
    images: Path | None  # the folder of a file's photos
    text_only: bool
    aspects: bool  # whether a file's own are needed
    encoding: str | None = None

    def posts_in(self, source: str) -> Iterator[Posted]:
        """The source is opened and checked at once, and its images are read as they are needed."""
        path = Path(source).expanduser()
        if IMAGE_FILE.search(source) or source.lower().endswith(".npz"):
            raise UserError(f'{source} is an image, and this model reads posts. Give --text "..." --image {source}.')
        if source != POSTS and not path.exists():
            raise UserError(f'{source} does not exist. Give a file of posts, a data set, or a post as --text "...".')
        return self._in_file(path) if path.is_file() and not is_info_file(path) else self._in_data_set(source)

    def _in_file(self, path: Path) -> Iterator[Posted]:
        if self.splits:
            raise UserError(f"{path} is one file, and only a data set has splits. Leave out --split.")
        try:
            posts = read_posts(path, self.images, encoding=self.encoding, labelled=["aspects"] if self.aspects else [])
        except UserError as error:
            raise UserError(f"{error}{' For a post on each line, use --texts.' * (path.suffix == '.txt')}") from error
        if not self._reads_images(path, any(post.image for post in posts)):
            return ((post, None) for post in posts)
        found = self._image_files(posts, path)
        if not any(found):
            raise UserError(
                f"None of the photos that {path} names is found. "
                "Give their folder with --images, or --no-images to read the texts alone."
            )
        if missing := [post.image for post, file in zip(posts, found, strict=True) if post.image and not file]:
            log.warning(f"{len(missing):,} posts are read without their photos, such as {missing[0]}. See --images.")
        return ((post, file and self._picture(post, file)) for post, file in zip(posts, found, strict=True))

    def _in_data_set(self, source: str) -> Iterator[Posted]:
        if self.images:
            raise UserError(f"--images goes with a file of posts, and {source} is a data set. Name one of its files.")
        data = open_posts(source)
        parts = [data.split(split_name(name)) for name in self.splits or data.splits]
        features = None if self.text_only else data.features
        if (images := self._reads_images(source, features is not None)) and features:
            self.model.check_features(features, source)
        return (one for part in parts for one in _with_regions(part, images))

    def _reads_images(self, source: object, has_some: bool) -> bool:
        if not self.text_only and self.model.reads_images and not has_some:
            raise UserError(
                f"The model was trained on posts with their images, and {source} has none. "
                "Give posts with images, or --no-images to read the texts alone."
            )
        if not self.text_only and has_some and not self.model.reads_images:
            log.warning(f"{source} is read without images: the model was trained on text alone.")
        return has_some and self.model.reads_images and not self.text_only

    def _image_files(self, posts: Sequence[Post], path: Path) -> list[Path | None]:
        root = self.images and (self.images.parent if self.images.name == FEATURES else self.images)
        if root and (root / FEATURES).is_dir():
            folder = RegionFolder(root)
            return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]
        return picture_files(posts, path, self.images)

    def _picture(self, post: Post, file: Path) -> Picture | None:
        """A bad photo does not stop a file."""
        try:
            return file if file.suffix.lower() == ".npz" else self.model.picture(file)
        except UnreadablePictureError as error:
            log.warning(f"Post {post.name} is read without {file}: {error.__cause__}.")
            return None


def _with_regions(posts: Posts, images: bool) -> Iterator[Posted]:
    for number, count in enumerate(posts.region_counts if images else [0] * len(posts)):
        yield posts.post(number), posts.regions(number, class_probs=False) if count else None
