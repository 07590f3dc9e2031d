"""A user's head on its trunk as one network, and the family of the models that are stored of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import DTypeLike

from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Task
from vlp_jax.errors import UserError, some
from vlp_jax.heads.head import Features, Head
from vlp_jax.heads.trunk import Arrays, Trunk, trunk_type
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint.loading import HEAD_FAMILY
from vlp_jax.train.distributed.mesh import GatheredParams
from vlp_jax.train.recipe import Runner, Training, bound
from vlp_jax.train.user_network import ListedParameters, build_network, require_only_parameters
from vlp_jax.weights.family import ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Weights

PREFIX = "own_head/"  # of the paths of the head's parameters
_MASKS = {"tokens": "token_mask", "regions": "region_mask"}
_PROBE_EXAMPLES, _PROBE_LENGTH = 11, 13  # They are unlike a head's own sizes, so that a misplaced axis shows.

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """What a model's card records of a trunk with a user's head. It holds no code."""

    trunk_kind: str
    trunk_config: dict[str, Any]
    head: str  # The name of its class, for messages. It is never looked up by that.
    inputs: Inputs
    fields: dict[str, Any]  # Those of the head that `config.model` has set.
    shapes: Shapes  # Of all parameters, by path.

    def trunk_card(self, card: ModelCard) -> ModelCard:
        """Return the card of the trunk alone, given that of the whole model."""
        return dataclasses.replace(card, kind=self.trunk_kind, config=self.trunk_config)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    raise UserError(f"{source.origin} is not a run with a head of your own. Name the workdir of one.")


def _write(config: HeadConfig, weights: Weights, layout: str | None) -> ExportPlan:
    raise UnfitError("it has a head of your own")


HEAD = ModelFamily(
    name=HEAD_FAMILY,
    config_type=HeadConfig,
    build=lambda config: ListedParameters(tuple(config.shapes.items())),
    matches=lambda tensors: False,
    read=_read,
    write=_write,
)


class HeadOnTrunk:
    """A user's head on a trunk. Making one tries the head on made-up features, and refuses what cannot be trained."""

    def __init__(self, head: Head, trunk: Trunk) -> None:
        self.head = head
        self.trunk = trunk
        self.wanted: set[str] = set()  # The features that the head reads, in training or otherwise.
        self.sample_outputs, self.head_shapes = self._try(_PROBE_LENGTH, training=False)
        name = type(head).__name__
        if self._try(_PROBE_LENGTH, training=True)[1] != self.head_shapes:
            raise UserError(f"{name} has other parameters in training than outside it. Call every layer in both.")
        if self._try(_PROBE_LENGTH + 1, training=False)[1] != self.head_shapes:
            raise UserError(
                f"The parameters of {name} depend on the number of tokens or regions, which varies. "
                "Pool over that axis, or apply a layer to each position."
            )
        shapes = [getattr(rows, "shape", ()) for rows in jax.tree.leaves(self.sample_outputs)]
        if not shapes or any(shape[:1] != (_PROBE_EXAMPLES,) for shape in shapes):
            raise UserError(
                f"{name} returns {some(list(map(str, shapes))) or 'nothing'} for {_PROBE_EXAMPLES} examples. "
                "Return an array, or a dict of arrays, with a row for each example."
            )

    @classmethod
    def of_card(
        cls,
        head_type: type[Head],
        name: str,
        card: ModelCard,
        trunks: Sequence[type[Trunk]],
        dtype: DTypeLike,
        fields: Mapping[str, Any] | None = None,
        dropout: float = 0.0,
    ) -> "HeadOnTrunk":
        """Return the network of the stored model `name`, and refuse a head that does not fit its weights."""
        config = HEAD.config_of(card)
        head = build_head(head_type, config.fields | dict(fields or {}), dtype)
        misfit = f"{head_type.__name__} does not fit {name}, which was trained with the head {config.head}"
        remedy = "Give the class as it was, or train in another workdir with config.init set to this one."
        if head.inputs != config.inputs:
            raise UserError(f'{misfit} and inputs = "{config.inputs}". {remedy}')
        trunk = trunk_type(name, config.trunk_kind, trunks)(name, config.trunk_card(card), head.inputs, dropout, dtype)
        network = cls(head, trunk)
        saved = {path: shape for path, shape in config.shapes.items() if path.startswith(PREFIX)}
        if differing := sorted({path for path, _ in network.head_shapes.items() ^ saved.items()}):
            raise UserError(f"{misfit}: they differ at {some(differing)}. {remedy}")
        return network

    def __call__(self, params: Params, pack: Pack, training: Training | None = None) -> Any:
        """Return the head's outputs, with a row for each of the pack's `real` flags."""
        head_training = training and Training(training.step, jax.random.fold_in(training.key, 1))
        of_trunk = {path: value for path, value in params.items() if not path.startswith(PREFIX)}
        gathered = GatheredParams(params)
        of_head = {path.removeprefix(PREFIX): gathered[path] for path in self.head_shapes}
        encoded = self.trunk.encode(of_trunk, pack, training, self.wanted)
        features = {name: encoded[name].astype(jnp.float32) for name in self.wanted - set(_MASKS.values())}
        for states, mask in _MASKS.items():
            if {states, mask} & self.wanted:
                # A row of padding is not masked, so that the head's mean or softmax over it stays finite.
                features[mask] = encoded[mask] | ~pack["real"][:, None]
            if states in self.wanted:  # A gap would otherwise show a state of another example.
                features[states] = jnp.where(features[mask][:, :, None], features[states], 0)
        return bound(self.head, of_head, head_training)(Features(features))

    def outputs(self, runner: Runner, task: Task, order: str = "example") -> Any:
        """Return the head's outputs for all of a task's examples, in the rows that its plans have as `order`."""
        packs = list(runner.map("head_outputs", self, task)) if len(task) else []
        if not packs:
            return jax.tree.map(lambda rows: np.zeros((0, *rows.shape[1:]), rows.dtype), self.sample_outputs)
        place_N = np.argsort(np.concatenate([plan.drawn[order] for plan, _ in packs]))

        def joined(*by_pack: np.ndarray) -> np.ndarray:
            real = [rows[: plan.examples] for (plan, _), rows in zip(packs, by_pack, strict=True)]
            return np.concatenate(real)[place_N]

        return jax.tree.map(joined, *(outputs for _, outputs in packs))

    def module(self, shapes: Shapes) -> nn.Module:
        """Return the model as the engine wants it, to list the parameters with these `shapes` and start the head's."""
        of_trunk = tuple((path, shape) for path, shape in shapes.items() if not path.startswith(PREFIX))
        return _Probed(self.head, of_trunk, tuple(self.trunk.widths.items()))

    def _try(self, length: int, *, training: bool) -> tuple[Any, Shapes]:
        """Trace the head, and return the shapes of its outputs and of its parameters."""

        def initialise() -> tuple[Any, Any]:
            features = Features(_made_up_features(self.trunk.widths, length))
            keys = dict.fromkeys(("params", "dropout") if training else ("params",), jax.random.key(0))
            outputs, variables = self.head.init_with_output(keys, features)
            self.wanted |= features.read
            return outputs, variables

        outputs, variables = jax.eval_shape(initialise)
        require_only_parameters(self.head, variables)
        params = traverse_util.flatten_dict(variables.get("params", {}), sep="/")
        return outputs, {PREFIX + path: leaf.shape for path, leaf in params.items()}


def build_head(head_type: type[Head], fields: Mapping[str, Any], dtype: DTypeLike) -> Head:
    """Make the user's head from the fields in `config.model`."""
    head = build_network(head_type, fields, dtype)
    if head.inputs not in get_args(Inputs):
        raise UserError(f"{head_type.__name__}.inputs is {head.inputs!r}. Choose from: {', '.join(get_args(Inputs))}.")
    return head


class _Probed(nn.Module):
    """The parameters of a trunk, which always come from a model, and those of a head, which may start afresh."""

    own_head: Head
    trunk_shapes: tuple[tuple[str, tuple[int, ...]], ...]
    widths: tuple[tuple[str, int], ...]

    @nn.compact
    def probe(self) -> None:
        for path, shape in self.trunk_shapes:
            self.param(path, nn.initializers.zeros, shape)
        self.own_head(Features(_made_up_features(dict(self.widths), _PROBE_LENGTH)))


def _made_up_features(widths: Mapping[str, int], length: int) -> Arrays:
    features = {}
    for name, width in widths.items():
        if name in _MASKS:
            features[name] = jnp.ones((_PROBE_EXAMPLES, length, width))
            features[_MASKS[name]] = jnp.ones((_PROBE_EXAMPLES, length), bool)
        else:
            features[name] = jnp.ones((_PROBE_EXAMPLES, width))
    return features
