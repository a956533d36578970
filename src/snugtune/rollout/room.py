"""How many sequences and prompts the KV cache has room for. The sampler and the planner both go by this."""

from dataclasses import dataclass
from math import ceil

# A prompt is held until its last answer ends. With room for this many times the prompts that would fill the slots,
# new groups can take the slots that such a group's other answers have left.
STRAGGLING = 2


@dataclass(frozen=True)
class Room:
    """`sequences` slots, whose sequences follow up to `prompts` different prompts, with up to `width` after each."""

    sequences: int
    prompts: int
    width: int
    prompt_tokens: int  # in the longest prompt
    new_tokens: int
    length: int  # of the longest sequence
    spare: bool = False  # One more slot keeps what the waiting part of a group needs of its prompt.

    @classmethod
    def of(cls, sequences: int, groups: int, copies: float, prompt_tokens: int, new_tokens: int) -> "Room":
        """For `groups` prompts with this many `copies` each, on average."""
        filling = sequences / copies
        prompts = min(sequences, ceil(STRAGGLING * filling), max(groups, ceil(filling - 1e-9)))
        spare = copies > 1 and sequences < round(groups * copies)
        width = min(sequences, ceil(copies))
        return cls(sequences, prompts, width, prompt_tokens, new_tokens, prompt_tokens + new_tokens, spare)

    @property
    def slots(self) -> int:
        return self.sequences + self.spare

    def places(self, window: int | None, may_share: bool = True) -> tuple[int, int]:
        """A layer's places for each slot, and for each prompt.

        Where sharing would save nothing, as with one answer to a prompt or a short window, a prompt has none of its
        own, and is kept with each of its sequences.
        """
        whole, own, prompt = (min(n, window or n) for n in (self.length, self.new_tokens, self.prompt_tokens))
        saves = self.prompts < self.sequences and self.slots * own + self.prompts * prompt < self.slots * whole
        return (own, prompt) if may_share and saves else (whole, 0)

    def tokens(self, window: int | None = None, may_share: bool = True) -> int:
        """All of a layer's places."""
        own, prompt = self.places(window, may_share)
        return self.slots * own + self.prompts * prompt
