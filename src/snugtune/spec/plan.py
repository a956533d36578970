"""The Plan: how to fit a Job. Any two Plans give the same update, up to rounding and dropout's draws."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    tokens: int = 2048  # most tokens a pass; a larger example goes alone
    chunk: int = 256  # tokens whose logits exist at once
    # Each of these three counts layers from the first. A layer that is offloaded or streamed is also recomputed.
    recomputed: int = 0  # keep only their input, and run again for the backward pass
    offloaded: int = 0  # that input waits in host memory
    streamed: int = 0  # their weights live in host memory
    tile: int = 0  # tokens that go through an MLP at once; 0 for all
    host_embeddings: bool = False
    host_gradients: bool = False
    host_optimizer: bool = False
    host_reward: bool = False  # a reward run's layers wait in host memory, and are streamed when it scores
    shards: int = 1  # processes that one copy of the weights and their state is spread over
    kernels: bool = False  # those that the card has passed, in place of plain PyTorch
    compiled: bool = False  # for layers that `fused.layer` does not cover
    captured: bool = False  # passes are replayed as CUDA graphs
    sequences: int = 64  # sampled at once, each with its keys and values in the cache

    def __post_init__(self) -> None:
        if max(self.offloaded, self.streamed) > self.recomputed:
            raise ValueError("Offloaded and streamed layers must be among the recomputed ones.")
        if self.captured and (self.recomputed or self.host_embeddings or self.host_gradients or not self.kernels):
            raise ValueError("A captured pass runs kernels, and neither recomputes nor waits for the host.")
