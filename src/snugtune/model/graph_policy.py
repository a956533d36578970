"""The policy for CUDA graphs, in training and in decoding: when they may be used, in which sizes, and their trial."""

from collections.abc import Callable

from torch import Tensor

from snugtune.families.modules import has_experts
from snugtune.families.records import rotation_switches
from snugtune.model.skeleton import Skeleton
from snugtune.ops import choice, scans
from snugtune.ops.agreement import mismatch, precision
from snugtune.ops.graphs import CaptureFailed, Recorder, refuse_waiting
from snugtune.spec.kernels import PLAIN, KernelFailed
from snugtune.spec.plan import Plan

Replay = Callable[[], Tensor]
MOST_GRAPHS = 48  # Beyond this many training graphs, the one that was used longest ago is dropped.
REACH = 256  # Without its kernel, a decoding graph attends over a multiple of this many places in the KV cache.
SPARSEST = 4  # A decoding graph serves until no more than one of this many of its rows is in use.


def filled_size(tokens: int) -> int:
    """The tokens of the training graph that takes a pack: a multiple of 64, and at most an eighth more."""
    step = max(64, 1 << max(0, tokens.bit_length() - 4))
    return -(-tokens // step) * step


def decoding_shape(rows: int, reach: int, current: tuple[int, int], slots: int) -> tuple[int, int] | None:
    """The rows and reach of a new graph for this step, with room to grow. None while the `current` shape serves."""
    if rows <= current[0] < SPARSEST * rows and reach <= current[1]:
        return None
    return min(slots, 1 << (rows - 1).bit_length()), -(-(reach + max(REACH // 4, reach // 4)) // REACH) * REACH


class GraphPolicy:
    """Decides for one model. A graph replays fixed kernels on fixed memory, and can never wait for the host."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.blueprint, self.device = skeleton, skeleton.blueprint, skeleton.wrapped.device
        self._has_experts = has_experts(skeleton.model)
        self._decoding_checked = False

    @property
    def _experts_wait(self) -> bool:
        return self._has_experts and self.device.kernels.experts == PLAIN

    def allows_training(self) -> bool:
        """Their memory stays taken, which would leave none to sample in. `Plan` rules out waits for the host."""
        blueprint, model, device = self.blueprint, self.skeleton.model, self.device
        adapters_alone = blueprint.trainable and not model.get_input_embeddings().weight.requires_grad
        layers = self.skeleton.layers
        attends = all(choice.can_be_captured(device, layer.head_size, layer.altered) for layer in layers)
        attends &= all(scans.can_be_captured(device, mixer.heads) for layer in layers for mixer in layer.mixers)
        fused = all(layer.fused for layer in self.skeleton.wrapped) and attends and device.kernels.graphs != PLAIN
        steady = not rotation_switches(model.config, 2**62)  # Otherwise it reads the longest position back.
        # A mixture's dropout draws by a pack's shape, which a graph changes, so no graph of it could be checked.
        mixes = not (self._experts_wait or (self._has_experts and blueprint.job.lora_dropout))
        adapters_alone &= not blueprint.images  # A graph takes nothing but tokens.
        return adapters_alone and fused and steady and mixes and not blueprint.job.task_spec.samples

    def allows_decoding(self, plan: Plan) -> bool:
        """Streamed layers, an embedding in host memory, and experts without their kernel all wait for the host."""
        waits = plan.waits or plan.shards > 1 or self._experts_wait
        return plan.kernels and self.device.kernels.decode_graphs != PLAIN and not waits

    def capture_decoding(self, step: Replay) -> Replay:
        """Record `step`, which must be safe to repeat. A model's first graph must give what the step itself gives.

        That is (rows, 3): a token, its log-probability and the entropy.
        """
        try:
            if self._decoding_checked:
                return Recorder().record(step)
            refuse_waiting(step)
            expected, replay = step(), Recorder().record(step)
        except CaptureFailed as failure:
            raise KernelFailed("decode_graphs", f"this model cannot be captured ({failure})") from failure
        found, unit = replay(), 2 * precision(self.blueprint.dtype)
        # Rounding may tip a close race between two tokens, but not most of them. The entropy does not depend on it.
        same = found[:, 0] == expected[:, 0]
        fault = mismatch("the entropy", found[:, 2], expected[:, 2], unit, 1.0)
        if not fault and 2 * int(same.sum()) < len(same):
            fault = "it drew other tokens"
        fault = fault or mismatch("the log-probability", found[:, 1] * same, expected[:, 1] * same, unit, 1.0)
        if fault and bool(expected.isfinite().all()):  # Otherwise the model is at fault, which the sampler reports.
            raise KernelFailed("decode_graphs", f"it gave wrong results ({fault})")
        self._decoding_checked = True
        return replay
