"""The interface to the cache of layers that do not keep KV for every token."""

from app.engine.sequence import Sequence


class LayerGroup:
    """The manager of those layers' cache. This base class is for a model that has none, and does nothing.

    `hashes` are those of a sequence's leading blocks that the full-attention layers have cached.
    """

    is_rewindable = True  # whether a sequence can go on after a batch of it has failed

    def longest_prefix(self, hashes: list[bytes]) -> int:
        """Return the most of those blocks that a sequence could start after."""
        return len(hashes)

    def admit(self, sequence: Sequence, hashes: list[bytes], num_reused: int) -> bool:
        """Start a sequence after `num_reused` blocks, if there is room. Either way, `free` follows."""
        return True

    def allocate(self, sequence: Sequence, lookahead: int) -> bool:
        """Make room for a sequence's next batch, with `lookahead` draft tokens."""
        return True

    def state_slots(self, sequence: Sequence, num_tokens: int, num_drafts: int) -> list[int]:
        """Return `Span.state_slots` for a sequence's next batch."""
        return []

    def commit(self, sequence: Sequence, filled: range) -> None:
        """Take note that more tokens are computed, which have filled the blocks at some indices."""

    def rewind(self, sequence: Sequence) -> None:
        """Drop what was set aside for tokens that are not computed."""

    def free(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds."""

    def stats(self) -> dict[str, int]:
        return {}
