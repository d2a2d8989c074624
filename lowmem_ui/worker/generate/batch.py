"""A batch that rows join and leave between passes, so that a finished row makes room for the next."""

import copy
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from lowmem_ui.plan.generation import MOST_GUESSES
from lowmem_ui.plan.layout import BatchLimits
from lowmem_ui.worker.generate.attention import Feed
from lowmem_ui.worker.generate.cache import Cache
from lowmem_ui.worker.generate.guessing import guessed
from lowmem_ui.worker.generate.passes import Passes
from lowmem_ui.worker.generate.rows import Row, Sampling, shared_prefix

_ANSWERS_REMEMBERED = 64


@dataclass(eq=False)
class _Member:
    row: Row
    state: Any
    num_shared: int  # How many of its first tokens an earlier member has too, and so need no slots of their own.
    slots: list[int] = field(default_factory=list)  # One for each of the row's tokens that has been computed.


class Batch:
    def __init__(self, passes: Passes, limits: BatchLimits, cache_type: torch.dtype) -> None:
        self._passes, self.limits = passes, limits
        self.cache = Cache(limits.cached_tokens, cache_type)
        self.waiting: deque[Row] = deque()
        self._members: list[_Member] = []  # The oldest comes first.
        self._answer_lengths: deque[int] = deque(maxlen=_ANSWERS_REMEMBERED)

    @property
    def rows(self) -> list[Row]:
        return [*(member.row for member in self._members), *self.waiting]

    def widen(self, limits: BatchLimits) -> None:
        """Take on new limits, whose cache is no smaller. What has been computed is kept."""
        self.limits, self.cache.slots.capacity = limits, limits.cached_tokens
        while len(self._members) > limits.rows:
            self._send_back()

    def advance(self, sampling: Sampling, *, may_guess: bool = False) -> list[Row]:
        """Make one pass, and return the rows that grew or ended in it. After an error, only `rows` may be used."""
        self._admit()
        feeds = self._feeds(may_guess=may_guess and not self._passes.is_recurrent)
        members = sorted(feeds, key=lambda each: (each.row.adapter or "", len(feeds[each].tokens), len(each.slots)))
        logits = self._passes.logits([feeds[member] for member in members], self.cache)

        def histories() -> list[list[int]]:
            return [each for member in members for each in _histories(member.row, feeds[member])]

        chosen = iter(sampling.choose(logits, histories) if len(logits) else [])
        for member in members:
            self._take(member, feeds[member], [next(chosen) for _ in range(feeds[member].num_logits)], sampling)
        return [member.row for member in members if feeds[member].num_logits]

    def _admit(self) -> None:
        """Let waiting rows in while the cache is likely to hold every member to its end."""
        if not self.waiting:
            return
        needs = (self._likely_length(each.row) - max(len(each.slots), each.num_shared) for each in self._members)
        room = self.cache.slots.num_free - sum(needs)
        while self.waiting and len(self._members) < self.limits.rows:
            row = self.waiting[0]
            alike = next((each.row.prompt for each in reversed(self._members) if each.row.adapter == row.adapter), [])
            num_shared = len(shared_prefix(alike, row.prompt))
            room -= self._likely_length(row) - num_shared
            if self._members and (room < 0 or not self._may_join(row)):
                return
            self._members.append(_Member(self.waiting.popleft(), self._passes.new_state(), num_shared))

    def _may_join(self, row: Row) -> bool:
        return self._passes.adapters.can_mix or row.adapter == self._members[0].row.adapter

    def _likely_length(self, row: Row) -> int:
        """A row is taken to write all that it may, until the answers so far say otherwise."""
        lengths = self._answer_lengths
        usual = sum(lengths) // len(lengths) if lengths else row.max_tokens
        return len(row.prompt) + min(max(usual, len(row.answer) + usual // 4 + 1), row.max_tokens)

    def _feeds(self, *, may_guess: bool) -> dict[_Member, Feed]:
        """Decide which tokens go through this pass, and give each a slot.

        A row may use slots that an earlier one fills in this same pass, since a layer writes all before it reads any.
        """
        feeds: dict[_Member, Feed] = {}
        slots, room = self.cache.slots, self.limits.pass_tokens
        while room and len(feeds) < len(self._members):
            member = self._members[len(feeds)]
            row, tokens = member.row, member.row.tokens
            self._skip_known(member, tokens)
            done = len(member.slots)
            # A recurrent layer's state can be kept only between passes.
            end = row.reusable if member.state is not None and done < row.reusable else len(tokens)
            new = tokens[done : min(end, done + room)]
            if len(new) > slots.num_free:
                self._send_back()
                continue
            is_complete = done + len(new) == len(tokens)
            spare = min(min(room, slots.num_free) - len(new), MOST_GUESSES)
            most = min(spare // len(self._members), row.max_tokens - len(row.answer) - 1)
            guesses = guessed(tokens, most) if may_guess and is_complete else []
            slots.extend(row.adapter, member.slots, new + guesses)
            feeds[member] = Feed(row.adapter, new + guesses, member.slots, is_complete + len(guesses), member.state)
            room -= len(new) + len(guesses)
        return feeds

    def _skip_known(self, member: _Member, tokens: list[int]) -> None:
        """Take over what is cached of a row, short of its last token, whose logits are needed."""
        slots, ahead = self.cache.slots, tokens[len(member.slots) : -1]
        count = len(known := slots.known(member.row.adapter, member.slots, ahead))
        if member.state is not None:
            count, state = slots.last_state(known)
            member.state = copy.deepcopy(state) if count else member.state
        slots.extend(member.row.adapter, member.slots, ahead[:count])

    def _send_back(self) -> None:
        """Free the youngest member's slots. It waits at the front, and goes on from its answer so far."""
        member = self._members.pop()
        self.cache.slots.release(member.slots)
        self.waiting.appendleft(member.row)

    def _take(self, member: _Member, feed: Feed, chosen: list[int], sampling: Sampling) -> None:
        """Add the chosen tokens to a row, up to the first that differs from its guess."""
        row, slots = member.row, self.cache.slots
        if member.state is not None and len(member.slots) == row.reusable:
            slots.keep_state(member.slots[-1], copy.deepcopy(member.state))
        for token, guess in zip(chosen, [*_guesses(feed), None], strict=False):
            sampling.add(row, token)
            if row.is_done or token != guess:
                break
        kept = 0 if row.is_done else len(row.prompt) + len(row.answer) - 1
        slots.release(member.slots[kept:])
        del member.slots[kept:]
        if row.is_done:
            self._members.remove(member)
            self._answer_lengths.append(len(row.answer))


def _guesses(feed: Feed) -> list[int]:
    return feed.tokens[len(feed.tokens) - feed.num_logits + 1 :]


def _histories(row: Row, feed: Feed) -> list[list[int]]:
    return [row.tokens + _guesses(feed)[:count] for count in range(feed.num_logits)]
