"""The steps of a run, with the mining that some sources need before each of their epochs."""

import contextlib
import dataclasses
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.mixing import Contents, Mixture, Position, Source
from vlp_jax.data.streams import Cursor, MinedTask
from vlp_jax.models.parameters import Params
from vlp_jax.train.checkpoints import Mined
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.feed import feed
from vlp_jax.train.mesh import own_places
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.settings import Settings


class Supply(contextlib.ExitStack):
    """Call `renew` before each `next`. A checkpoint holds `mined`, since the weights that made it are gone by then."""

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[Source],
        settings: Settings,
        runner: PackRunner,
        position: Position,
        mined: Mapping[str, Mined],
    ) -> None:
        super().__init__()
        self._recipe, self._sources, self._settings, self._mesh = recipe, sources, settings, runner.mesh
        self._position, self.mined, self._runner = position, dict(mined), runner
        self._steps: Iterator[tuple[Pack, Contents]] | None = None

    def renew(self, params: Params) -> None:
        """Mines for each source that is about to begin an epoch, and restarts the pipeline if there was one."""
        for source in self._sources:
            epoch = self._position.cursors.get(source.name, Cursor()).epoch
            if source.mined and (source.name not in self.mined or self.mined[source.name].epoch != epoch):
                self.close()
                self._steps, self.mined[source.name] = None, self._mine(source, epoch, params)
        if self._steps is None:
            settings, sources = self._settings, [self._for_this_epoch(source) for source in self._sources]
            own = own_places(settings.packs_per_step, self._mesh)
            mixture = Mixture(sources, settings.seed, settings.packs_per_step, self._position, settings.steps, own)
            self._steps = self.enter_context(feed(mixture, settings.data.workers, self._mesh))

    def __next__(self) -> tuple[Pack, Contents]:
        assert self._steps is not None
        packs, contents = next(self._steps)
        self._position = contents.after
        return packs, contents

    def _mine(self, source: Source, epoch: int, params: Params) -> Mined:
        began = time.perf_counter()
        rng = np.random.default_rng([self._settings.seed, zlib.crc32(source.name.encode()), epoch])
        table = self._recipe.mine(source, self._runner.using(params), rng)
        log.info(f"Mined {source.name} for epoch {epoch + 1} in {time.perf_counter() - began:.0f} s.")
        return Mined(epoch, table)

    def _for_this_epoch(self, source: Source) -> Source:
        if not source.mined:
            return source
        return dataclasses.replace(source, task=cast(MinedTask, source.task).with_mined(self.mined[source.name].table))
