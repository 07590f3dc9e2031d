"""What examples need of a pack, and how they are laid out in it. Each view is a stream with rows of its own."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.data.layout import Pack, counting, pad, token_stream
from vlp_jax.data.planning import PackShape, choose_rows, even_sample, roomy
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.affection.examples import UNKNOWN, Example, Examples
from vlp_jax.recipes.affection.model import MASKED, AffectionConfig

_SAMPLE = 20_000  # examples whose lengths decide a pack's shape


def node_needs(config: AffectionConfig, width_N: np.ndarray, places: int) -> dict[str, np.ndarray]:
    """The idiom's pieces, and for a tree the nodes that are left after each merge."""
    levels = places if config.variant.reader == "compose" else 1
    return {_level(level): np.maximum(width_N - level, 0) for level in range(levels)}


def _level(level: int) -> str:
    return f"nodes{level:02d}" if level else "pieces"


def shape_for(config: AffectionConfig, lengths: Mapping[str, np.ndarray], width_N: np.ndarray, count: int) -> PackShape:
    """Of a pack that holds `count` such examples on average, and any one."""
    sample = even_sample(len(width_N), min(_SAMPLE, 64 * len(width_N)))
    places = max(2, int(width_N.max()))
    longest = {view: int(length_N.max()) for view, length_N in lengths.items()}
    streams = {view: choose_rows(length_N[sample], longest[view], count) for view, length_N in lengths.items()}
    lists = {
        name: int(max(1, need_N.max(), np.ceil(roomy(need_N[sample], count))))
        for name, need_N in node_needs(config, width_N, places).items()
    }
    return PackShape(count + max(1, count // 8), streams, lists, longest | {"idiom": places})


@dataclasses.dataclass
class AffectionTask:
    examples: Examples
    items: np.ndarray
    per_pack: int

    @functools.cached_property
    def shape(self) -> PackShape:
        lengths, width_N = self.examples.lengths(self.items), self.examples.width_N[self.items]
        return shape_for(self.examples.config, lengths, width_N, min(self.per_pack, len(self)))

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    def __len__(self) -> int:
        return len(self.items)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        numbers, places = self.items[examples], self.shape.longest["idiom"]
        nodes = node_needs(self.examples.config, self.examples.width_N[numbers], places)
        return {"example": numbers} | self.examples.lengths(numbers) | nodes

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        examples = [self.examples.example(number) for number in plan.drawn["example"].tolist()]
        return lay_out(self.examples.config, examples, plan.starts, self.shape)


def lay_out(
    config: AffectionConfig, examples: Sequence[Example], starts: Mapping[str, np.ndarray], shape: PackShape
) -> Pack:
    width_N, places = np.array([one.width for one in examples]), shape.longest["idiom"]
    pack: Pack = {"width": pad(width_N, shape.examples, np.int32), "places": np.zeros(places, bool), "targets": {}}
    levels = {name: _nodes(count_N, shape.lists[name]) for name, count_N in node_needs(config, width_N, places).items()}
    for view in config.views:
        ids = [one.ids[view] for one in examples]
        pack[view] = token_stream(ids, [np.arange(len(own)) for own in ids], starts[view], shape.streams[view])
        if view == MASKED and config.variant.reader == "coattention-full":
            start_N, count_N = (pad(each, shape.examples, np.int32) for each in (starts[view], list(map(len, ids))))
            pack["context"] = {"start": start_N, "count": count_N, "places": np.zeros(shape.longest[view], bool)}
        else:
            first_N = pad(starts[view] + [one.starts[view] for one in examples], shape.examples, np.int32)
            pack[view]["read"] = first_N[levels["pieces"]["example"]] + levels["pieces"]["place"]
    if config.variant.reader == "compose":
        pack["levels"] = {f"{level:02d}": nodes for level, nodes in enumerate(levels.values())}
    for name in examples[0].targets:
        labels_N = np.array([one.targets[name] for one in examples])
        known_N = pad(labels_N != UNKNOWN, shape.examples, bool)
        pack["targets"][name] = {"label": pad(labels_N.clip(min=0), shape.examples, np.int32), "known": known_N}
    return pack


def _nodes(count_N: np.ndarray, capacity: int) -> dict[str, np.ndarray]:
    example_P = np.repeat(np.arange(len(count_N)), count_N)
    return {"example": pad(example_P, capacity, np.int32), "place": pad(counting(count_N), capacity, np.int32)}
