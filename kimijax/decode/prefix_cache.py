"""A tree of the prompts seen so far, in blocks, within a memory limit.

Attention's entries can be cut anywhere, but a recurrent state cannot be rewound. So a prompt can
be taken up only at the end of a block that has a snapshot of every state.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Optional


@dataclasses.dataclass(eq=False)
class Block:
    """Starts at a multiple of the block size. Only one of full size has children."""

    parent: Optional["Block"]
    tokens: tuple[int, ...]
    end: int
    histories: Any = None
    states: Any = None
    bytes: int = 0
    used: int = 0
    children: dict[tuple[int, ...], "Block"] = dataclasses.field(default_factory=dict)
    child_lengths: set[int] = dataclasses.field(default_factory=set)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)


class PrefixCache:
    def __init__(self, block_size: int, limit: int) -> None:
        self.block_size, self.limit = block_size, limit
        self._clock = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self.root, self.bytes = Block(None, (), 0), 0
        self._blocks: set[Block] = {self.root}
        self._leaves: set[Block] = set()

    def __contains__(self, block: Block | None) -> bool:
        return block in self._blocks

    def longest(self, after: Block, tokens: Sequence[int], end: int) -> list[Block]:
        """The blocks that lead from `after` to the last snapshot within `tokens[:end]`."""

        def fitting(parent: Block) -> list[Block]:
            ahead = tuple(tokens[parent.end : min(parent.end + self.block_size, end)])
            found = (parent.children.get(ahead[:n]) for n in parent.child_lengths)
            return [block for block in found if block]

        best, frontier = after, [after]
        while frontier:
            best = max([best, *(b for b in frontier if b.states is not None)], key=lambda b: b.end)
            frontier = [child for block in frontier for child in fitting(block)]
        best.used, path = next(self._clock), []
        while best is not after and best.parent:
            path.append(best)
            best = best.parent
        return path[::-1]

    def has_room(self, parent: Block, size: int) -> bool:
        """Whether a child would fit, if all but its ancestors were dropped."""
        return parent in self and (parent.end // self.block_size + 1) * size <= self.limit

    def add(
        self, parent: Block, tokens: tuple[int, ...], histories: Any, states: Any, size: int
    ) -> Block:
        """Or renew a block that is there, say with the snapshot that it lacked."""
        block = parent.children.get(tokens) or Block(parent, tokens, parent.end + len(tokens))
        self.bytes += size - block.bytes
        block.histories, block.states, block.bytes = histories, states, size
        block.used = next(self._clock)
        parent.children[tokens] = block
        parent.child_lengths.add(len(tokens))
        self._blocks.add(block)
        self._leaves.discard(parent)
        if not block.children:
            self._leaves.add(block)
        while self.bytes > self.limit:
            self._drop(min(self._leaves, key=lambda leaf: leaf.used))
        return block

    def _drop(self, leaf: Block) -> None:
        parent = leaf.parent
        assert parent is not None
        del parent.children[leaf.tokens]
        self._blocks.remove(leaf)
        self._leaves.remove(leaf)
        self.bytes -= leaf.bytes
        leaf.histories = leaf.states = None
        parent.used = max(parent.used, leaf.used)
        if not parent.children and parent is not self.root:
            self._leaves.add(parent)
