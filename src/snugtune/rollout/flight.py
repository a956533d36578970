"""Continuous batching: the sequences in flight take a step together, and a finished one gives way to a waiting one."""

from collections import deque
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

import torch
from torch import Tensor

from snugtune.data.pack import split
from snugtune.model.pictured import position_shift
from snugtune.ops.device import Transfer
from snugtune.rollout.decoder import Decoder, Seat
from snugtune.rollout.drawing import Draft, TokenSampler
from snugtune.rollout.lockstep import Lockstep
from snugtune.rollout.room import Room


class _Drawn(NamedTuple):
    """A token for each of these drafts, on its way to the host."""

    drafts: list[Draft]
    chosen: Transfer


class Flight:
    """The drafts in flight fill the first slots of the KV cache, with no gaps.

    On a card the host runs a step ahead: it starts the next step before it looks at the tokens of the last. So the card
    never waits for the host, and a draft that has drawn an end token takes one more step, whose token is dropped.
    """

    def __init__(self, sampler: TokenSampler, groups: list[list[Draft]], allowed: Room, lockstep: Lockstep) -> None:
        """The drafts of a group have the same tokens so far. The cache is no larger than the `allowed` one."""
        self.sampler, self.network, self.lockstep, self.waiting = sampler, sampler.network, lockstep, deque(groups)
        self.room = _room_for(groups, sampler.sampling.max_new_tokens, allowed)
        self.decoder = Decoder(sampler, self.room)
        self.flying: list[Draft] = []
        self.seats: list[Seat] = []
        # When only part of a group finds slots, the rest finds its prompt here and in the spare slot.
        self.spare: tuple[Seat, Tensor] | None = None
        self.ahead: set[Draft] = set()  # Each of these has a token that the host has not yet seen.

    def run(self) -> None:
        plan = self.network.plan
        # Where weights are fetched for every step, a wasted one would cost more than all the waiting.
        runs_ahead = self.network.device.is_card and not plan.waits and plan.shards == 1
        unseen: list[_Drawn] = []
        while self.flying or self.waiting or unseen:
            started = [*self._step(), *self._admit()]
            due, unseen = (unseen, started) if runs_ahead else (started, [])
            for drafts, chosen in due:
                self.sampler.extend(drafts, chosen.finish()[0])
            self.ahead = set(chain.from_iterable(each.drafts for each in unseen))
            self._retire()

    def _cached(self, draft: Draft) -> int:
        """How many of its tokens the cache holds, which is all but the latest."""
        return len(draft) + (draft in self.ahead) - 1

    def _step(self) -> list[_Drawn]:
        if not self.flying:
            return []
        self.lockstep.before_pass()
        positions, noise = list(map(self._cached, self.flying)), self.sampler.noise(self.flying, self.ahead)
        return [_Drawn(self.flying.copy(), self.network.device.take(self.decoder.step(self.seats, positions, noise)))]

    def _admit(self) -> list[_Drawn]:
        """Prefill waiting prompts into the free slots, and draw the first token of each draft that got one."""
        decoder, room, first, states = self.decoder, self.room, len(self.flying), []
        held = {seat.prompt for seat in self.seats}
        if self.spare and first < room.sequences:
            seat, state = self.spare
            slots, rest = self._seat(seat)
            decoder.copy(room.sequences, slots, seat.start, seat.start)
            states.append(state.expand(slots.stop - slots.start, -1))
            held.add(seat.prompt)
            self.spare = self.spare if rest else None
        seated = []
        for place in (place for place in range(room.prompts) if place not in held) if self.waiting else ():
            if self.waiting and len(self.flying) < room.sequences:
                seat = Seat(
                    place, len(self.waiting[0][0]), position_shift(self.network.config, self.waiting[0][0].images)
                )
                seated.append((seat, *self._seat(seat)))
        hidden: dict[int, Tensor] = {}
        for indices in split([seat.start for seat, _, _ in seated], self.network.plan.tokens) if seated else ():
            firsts, places = [seated[i][1].start for i in indices], [seated[i][0].prompt for i in indices]
            self.lockstep.before_pass()
            found = decoder.prefill([self.flying[slot].span() for slot in firsts], firsts, places)
            hidden.update(zip(indices, found, strict=True))
        for index, (seat, slots, rest) in enumerate(seated):
            if slots.stop - slots.start > 1:
                decoder.copy(slots.start, slice(slots.start + 1, slots.stop), seat.start, seat.start)
            if rest:
                decoder.copy(slots.start, slice(room.sequences, None), seat.start, seat.start)
                self.spare = seat, hidden[index]
            states.append(hidden[index].expand(slots.stop - slots.start, -1))
        if not states:
            return []
        drafts = self.flying[first:]
        chosen = decoder.begin(first, torch.cat(states), self.sampler.noise(drafts))
        return [_Drawn(drafts, self.network.device.take(chosen))]

    def _seat(self, seat: Seat) -> tuple[slice, bool]:
        """Give slots to the next group. Returns them, and whether some of it still waits."""
        group, first = self.waiting.popleft(), len(self.flying)
        self.flying += group[: self.room.sequences - first]
        self.seats += [seat] * (len(self.flying) - first)
        if rest := group[self.room.sequences - first :]:
            self.waiting.appendleft(rest)
        return slice(first, len(self.flying)), bool(rest)

    def _retire(self) -> None:
        """Free the slots of those that have ended, or whose last token is on its way."""
        limit = self.sampler.sampling.max_new_tokens
        for slot in reversed(range(len(self.flying))):
            draft = self.flying[slot]
            if draft.answer or len(draft.tokens) + (draft in self.ahead) >= limit:
                last, seat = self.flying.pop(), self.seats.pop()
                if slot < len(self.flying):
                    self.decoder.copy(len(self.flying), slice(slot, slot + 1), self._cached(last), seat.start)
                    self.flying[slot], self.seats[slot] = last, seat


def _room_for(groups: list[list[Draft]], limit: int, allowed: Room) -> Room:
    """For as many sequences as take no more of the cache than is `allowed`.

    That is fewer than the Plan's where they share less than was planned: in an evaluation, with one answer to each
    prompt, and after running out of memory, when each draft's tokens so far are its own prompt.
    """
    total, firsts = sum(map(len, groups)), [group[0] for group in groups]
    lengths = max(map(len, firsts)), limit - min(len(draft.tokens) for draft in firsts)
    for sequences in count(min(total, allowed.sequences), -1):
        room = Room.of(sequences, len(groups), total / len(groups), *lengths)
        room = replace(room, width=min(sequences, max(map(len, groups))), length=allowed.length)
        if sequences == 1 or replace(room, spare=False).tokens() <= replace(allowed, spare=False).tokens():
            break
    # If no layer keeps prompts apart, they take no room, and need not be few.
    return room if room.places(None)[1] else replace(room, prompts=room.sequences)
