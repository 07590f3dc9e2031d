"""The data kind of idioms. `prepare/idioms.py` plans its data sets."""

from pathlib import Path

from vlp_jax.data.data_kind import DataKind, OptionGroup
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.demo import IDIOMS, invent_splits
from vlp_jax.data.idioms.idiom import VERSION, write_idioms
from vlp_jax.data.idioms.inventory import holds_idioms, open_lexicon
from vlp_jax.data.store import Dataset


class IdiomKind(DataKind):
    """Idioms with their labels. An example has no payload, and its texts are the passages that use the idiom."""

    name = "idioms"
    contents = "idioms"
    noun = "idiom"
    text_noun = "passage"
    made_from = "a lexicon"
    option_groups = ("contexts",)
    implied_by = ("contexts",)
    version = VERSION
    needs_payload = False
    config = "affection"
    demo = IDIOMS
    demo_folder = "idioms-1"

    def recognises(self, path: Path, encoding: str | None) -> bool:
        return path.is_dir() and holds_idioms(path, encoding)

    def open_source(self, path: Path, columns: Columns, encoding: str | None, media: Path | None) -> RecordSource:
        return open_lexicon(path, columns, encoding)

    def refusal(self, group: OptionGroup) -> str:
        if group == "part":
            return "A lexicon of idioms is prepared in one piece. Omit --part."
        return "A lexicon of idioms has no images or clips. Omit the options for those, or give --kind."

    def training_flags(self, dataset: Dataset) -> list[str]:
        has_passages = all(split.caption_count for split in dataset.splits.values())
        return ["--config.model.variant=max-pooling-masked"] if has_passages else []

    def write_demo(self, out: Path, path: str) -> None:
        write_idioms("slide", invent_splits(), out)


KIND = IdiomKind()
