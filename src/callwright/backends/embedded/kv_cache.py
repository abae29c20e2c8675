"""Prefix caching: tracks the tokens in each slot of the KV cache, and assigns slots to prompts."""

from msgspec import Struct

from callwright.backends.embedded.llama_context import LlamaContext
from callwright.backends.embedded.prefixes import get_common_prefix_length

# A prompt's last tokens start the assistant's turn. The next request may render them differently.
GENERATION_PROMPT_TOKENS = 8
_EVICTION_TOKENS = 128  # How many tokens one eviction removes.


class _Slot(Struct):
    tokens: list[int] = []
    history_length: int = 0  # The length of the slot's prompt, without its generation prompt.
    salt_digest: bytes = b""  # The slot matches only prompts with the same digest.


class KVCacheManager:
    """Owns the slots of `context`. A slot that is not acquired is idle and keeps its prefix."""

    def __init__(self, context: LlamaContext) -> None:
        self._context = context
        self._slots = [_Slot() for _ in range(context.slot_count)]
        self._idle_slots = list(range(context.slot_count))  # In the order of eviction.

    def get_length(self, slot: int) -> int:
        """Return the number of tokens that are cached in `slot`."""
        return len(self._slots[slot].tokens)

    def get_longest_match(self, tokens: list[int], salt_digest: bytes) -> int:
        """Return the longest prefix length that any slot shares with `tokens`, reusable or not."""
        slots = range(len(self._slots))
        return max(self._get_match_length(slot, tokens, salt_digest) for slot in slots)

    def acquire_slot(self, tokens: list[int], salt_digest: bytes) -> int:
        """Return a slot that contains the longest reusable prefix of `tokens`.

        The last token is never reused, because a forward pass must compute its logits.
        """
        source, length = self._find_best_source(tokens[:-1], salt_digest)
        is_source_idle = length > 0 and source in self._idle_slots
        if is_source_idle:
            self._idle_slots.remove(source)
        is_continuation = is_source_idle and length == self.get_length(source)
        if is_continuation and self._context.supports_rollback:
            # This is a conversation's next turn. Extending the slot in place loses no prefix.
            slot = source
        else:
            slot = self._allocate_empty_slot()
            if length:
                self._copy_slot(source, slot)
                self.truncate_slot(slot, length)
            if is_source_idle:
                # If the new prompt contains the source's history but not its response, the client
                # has rewritten that response and will not send it again.
                is_obsolete = length >= self._slots[source].history_length
                self._idle_slots.insert(0 if is_obsolete else len(self._idle_slots), source)
        self._slots[slot].history_length = len(tokens) - GENERATION_PROMPT_TOKENS
        self._slots[slot].salt_digest = salt_digest
        return slot

    def release_slot(self, slot: int) -> None:
        """Make `slot` idle, and empty the idle slots that are prefixes of it."""
        if self._context.supports_rollback:
            # A redundant slot would otherwise cause the eviction of another conversation.
            for idle_slot in self._idle_slots:
                idle = self._slots[idle_slot]
                reusable_length = self._get_reusable_length(slot, idle.tokens, idle.salt_digest)
                if reusable_length == len(idle.tokens):
                    self.truncate_slot(idle_slot, 0)
        self._idle_slots.append(slot)

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        """Record that a forward pass has added `tokens` to `slot`."""
        self._slots[slot].tokens += tokens

    def save_checkpoint(self, slot: int) -> None:
        """Copy `slot` to an idle slot, for a model that cannot roll back to this state later."""
        checkpoint_slot = self._allocate_empty_slot()
        self._copy_slot(slot, checkpoint_slot)
        self._idle_slots.append(checkpoint_slot)

    def truncate_slot(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens, or none if the model cannot roll back that far."""
        tokens = self._slots[slot].tokens
        if length >= len(tokens):
            return
        can_resume = self._context.can_resume(slot, len(tokens), length)
        if can_resume and self._context.truncate_slot(slot, length):
            del tokens[length:]
        else:
            self.clear_slot(slot)

    def clear_slot(self, slot: int) -> None:
        """Empty `slot`, including any unrecorded tokens that a failed forward pass left in it."""
        self._context.truncate_slot(slot, 0)
        self._slots[slot].tokens.clear()

    def evict_tokens(self) -> bool:
        """Shorten the first idle slot that has tokens. Return False if all of them are empty."""
        for slot in self._idle_slots:
            if length := self.get_length(slot):
                self.truncate_slot(slot, max(0, length - _EVICTION_TOKENS))
                return True
        return False

    def _find_best_source(self, tokens: list[int], salt_digest: bytes) -> tuple[int, int]:
        """Return the slot with the longest reusable prefix, and that prefix's length.

        Among equal matches the shortest slot wins, since it may be extended in place.
        """
        length, _, source = max(
            (self._get_reusable_length(slot, tokens, salt_digest), -self.get_length(slot), slot)
            for slot in range(len(self._slots))
        )
        return source, length

    def _get_match_length(self, slot: int, tokens: list[int], salt_digest: bytes) -> int:
        if self._slots[slot].salt_digest != salt_digest:
            return 0
        return get_common_prefix_length(self._slots[slot].tokens, tokens)

    def _get_reusable_length(self, slot: int, tokens: list[int], salt_digest: bytes) -> int:
        length = self._get_match_length(slot, tokens, salt_digest)
        return length if self._context.can_resume(slot, self.get_length(slot), length) else 0

    def _allocate_empty_slot(self) -> int:
        """Take an empty idle slot, or else clear the first one in the order of eviction."""
        empty_slots = (slot for slot in self._idle_slots if not self.get_length(slot))
        slot = next(empty_slots, self._idle_slots[0])
        self._idle_slots.remove(slot)
        self.clear_slot(slot)
        return slot

    def _copy_slot(self, source: int, target: int) -> None:
        self._context.copy_slot(source, target)
        original = self._slots[source]
        tokens = original.tokens.copy()
        self._slots[target] = _Slot(tokens, original.history_length, original.salt_digest)
