"""MineDojo's dense reward, for a batch of environments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from vlp_jax.errors import UserError
from vlp_jax.inference.clips import ClipReader
from vlp_jax.nn.losses import mask_scores

FrameEncoder = Callable[[np.ndarray], jax.Array | np.ndarray]  # from uint8 [B, T, H, W, 3] to features [B, T, D]
Pooling = jax.tree_util.Partial  # from those features to the clips' vectors [B, D]; it may be passed through `jit`


class Reward:
    """The reward max(0, p - 1 / N), where p is the probability of an environment's task among its N prompts.

    The features of each environment's latest frames stay on the device, so that a frame is encoded once. In shapes,
    E counts the environments and N the negatives. `rival_EN` marks the negatives that differ from a task.
    """

    def __init__(
        self,
        reader: ClipReader,
        frame_features: FrameEncoder,
        pooling: Pooling,
        scale: float,
        task_ED: np.ndarray,
        negative_ND: np.ndarray,
        rival_EN: np.ndarray,
    ) -> None:
        self._reader = reader
        self._frame_features = frame_features
        self._pooling = pooling
        self._task_count = len(task_ED)
        self._prompts = jax.device_put((scale * task_ED, scale * negative_ND, rival_EN))
        self._black_11D = jnp.asarray(frame_features(np.zeros((1, 1, *reader.size, 3), np.uint8)))
        self._recent_ETD: jax.Array | None = None

    def reset(self) -> None:
        """Begin a new episode in all environments, whose number may then change."""
        self._recent_ETD = None

    def step(self, frames: ArrayLike, first: ArrayLike = False) -> np.ndarray:
        """Return each environment's reward for its new frame. `first` marks those whose frame begins an episode."""
        frames_EHWC = self._reader.resize(frames, "The batch of frames")
        count = len(frames_EHWC)
        if self._recent_ETD is not None:
            expected = len(self._recent_ETD)
        else:  # A single task serves any number of environments.
            expected = self._task_count if self._task_count > 1 else count
        if count != expected:
            raise UserError(f"There are {count} frames for {expected} environments. Give one frame for each.")
        if np.shape(first) not in ((), (count,)):
            raise UserError(f"first has the shape {list(np.shape(first))}. Give one flag, or {count}.")
        if self._recent_ETD is None:
            self._recent_ETD = jnp.tile(self._black_11D, (count, self._reader.frames, 1))
        new_E1D = self._frame_features(frames_EHWC[:, None])
        first_E = np.broadcast_to(np.asarray(first, bool), count)
        state = (self._recent_ETD, self._black_11D, first_E, new_E1D)
        self._recent_ETD, reward_E = _rewards(self._pooling, *state, *self._prompts)
        return np.array(reward_E)


@jax.jit
def _rewards(
    pooling: Pooling,
    recent_ETD: jax.Array,
    black_11D: jax.Array,
    first_E: jax.Array,
    new_E1D: jax.Array,
    task_ED: jax.Array,
    negative_ND: jax.Array,
    rival_EN: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the latest frames' features with the new ones added, and the rewards. The prompts come scaled."""
    recent_ETD = jnp.concatenate([jnp.where(first_E[:, None, None], black_11D, recent_ETD[:, 1:]), new_E1D], axis=1)
    video_ED = pooling(recent_ETD)
    others_EN = mask_scores(jnp.matmul(video_ED, negative_ND.T, precision="highest"), rival_EN)
    task_E1 = (video_ED * task_ED).sum(1, keepdims=True)
    probability_E = jax.nn.softmax(jnp.concatenate([task_E1, others_EN], axis=1))[:, 0]
    return recent_ETD, jax.nn.relu(probability_E - 1 / (1 + rival_EN.sum(1)))
