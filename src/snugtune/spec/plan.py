"""The Plan: how to fit a Job. Any two Plans give the same update, up to rounding and dropout's draws."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """How a Job is fitted into memory. It decides speed and memory, and never the result."""

    tokens: int = 2048  # most tokens a pass; a larger example goes alone
    chunk: int = 256  # tokens whose logits exist at once
    # Each of these three counts layers from the first. An offloaded layer is also recomputed.
    recomputed: int = 0  # activation checkpointing: they keep only their input, and run again for the backward pass
    offloaded: int = 0  # that input waits in host memory
    streamed: int = 0  # their weights are on the device only while they run
    tile: int = 0  # tokens that go through an MLP at once; 0 for all
    host_embeddings: bool = False
    host_gradients: bool = False
    host_optimizer: bool = False
    host_reward: bool = False  # a reward run's layers wait in host memory, and are streamed when it scores
    host_tower: bool = False  # the vision tower is on the device only while it encodes a pass's images
    shards: int = 1  # processes that one copy of the weights and their state is spread over
    kernels: bool = False  # those that the card has passed, in place of plain PyTorch
    compiled: bool = False  # for layers that `fused.layer` does not cover
    captured: bool = False  # passes are replayed as CUDA graphs
    sequences: int = 64  # sampled at once, each with its slot in the KV cache
    together: int = 1  # passes that go through each layer before any goes on, so that a streamed one is fetched once
    together_evaluating: int = 0  # the same without gradients, where that can be more
    on_disk: int = 0  # of the streamed layers, from the first, those that are read from disk and not from host memory
    disk_embeddings: bool = False
    disk_head: bool = False  # with the embedding that it is tied to
    disk_optimizer: bool = False
    disk_gradients: bool = False

    def __post_init__(self) -> None:
        if self.offloaded > self.recomputed or self.on_disk > self.streamed:
            raise ValueError(
                "Offloaded layers must be among the recomputed ones, and those on disk among the streamed."
            )
        if self.disk_optimizer > self.host_optimizer or self.disk_gradients > self.host_gradients:
            raise ValueError("State on disk passes through host memory.")
        if self.captured and (self.recomputed or self.waits or self.host_gradients or not self.kernels):
            raise ValueError("A captured pass runs kernels, and neither recomputes nor waits for the host.")
        if self.shards > 1 and (self.uses_disk or self.together > 1):
            raise ValueError("Sharded weights are fetched by FSDP2, for one pass at a time and never from disk.")

    @property
    def waits(self) -> bool:
        """Whether a pass must wait for weights that are not on the device."""
        return bool(self.streamed or self.host_embeddings or self.disk_embeddings or self.disk_head)

    @property
    def uses_disk(self) -> bool:
        return bool(
            self.on_disk or self.disk_embeddings or self.disk_head or self.disk_optimizer or self.disk_gradients
        )
