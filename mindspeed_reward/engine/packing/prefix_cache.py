"""The directory of a bounded cache of keys and values: which prefix lies in which slots.

It is deterministic, so the ranks of a replica each keep their own and agree without talking.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.tokens.ids import Tokens, common_length

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, np.int64)


@dataclass(eq=False)
class _CacheNode:
    """A run of cached tokens with no fork among them."""

    start: int  # the position of its first token
    tokens: Tokens
    slots: Slots
    siblings: dict[int, "_CacheNode"]  # the parent's children
    children: dict[int, "_CacheNode"] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class PrefixCache:
    """A radix tree with a slot a token. The least recently used branch goes first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._roots: dict[int, _CacheNode] = {}
        # A node is in one of these two. In the second, it follows its children, so the first there is a leaf.
        self._in_use: dict[_CacheNode, None] = {}
        self._by_last_use: OrderedDict[_CacheNode, None] = OrderedDict()
        # The last walk. Rows come in sorted order, so the next goes on from it, and a deep tree costs no more.
        self._path: list[_CacheNode] = []
        self._path_tokens: Tokens = np.empty(0, np.int32)
        self._path_slots = NO_SLOTS
        self._free = np.arange(self.capacity, dtype=np.int64)
        self._free_count = self.capacity

    def find(self, tokens: Tokens) -> Slots:
        """The slots of the longest cached prefix."""
        known = self._walk(tokens)
        return self._path_slots[:known]

    def start_micro_batch(self) -> None:
        """Let earlier entries be evicted. Those of one micro-batch are written at once, so none may replace another."""
        self._by_last_use.update(dict.fromkeys(sorted(self._in_use, key=lambda node: -node.start)))
        self._in_use = {}

    def store(self, tokens: Tokens) -> tuple[int, Slots]:
        """Keep as long a prefix as fits. Returns the first position that must be written, and the slots from there."""
        known = self._walk(tokens)
        if self._path and known < self._path[-1].end:
            self._path[-1] = self._split(self._path[-1], known)
        for node in reversed(self._path):
            if node in self._in_use:  # and so are all above it
                break
            self._by_last_use.pop(node, None)
            self._in_use[node] = None
        slots = self._allocate(len(tokens) - known)
        if len(slots):
            siblings = self._path[-1].children if self._path else self._roots
            leaf = _CacheNode(known, tokens[known : known + len(slots)].copy(), slots, siblings)
            siblings[int(tokens[known])] = leaf
            self._in_use[leaf] = None
        return known, slots

    def _walk(self, tokens: Tokens) -> int:
        """How many leading tokens are cached. The path then ends at the node that holds the last of them."""
        path = self._path
        depth = common_length(self._path_tokens, tokens)
        while path and path[-1].start >= depth:
            path.pop()
        kept = len(path)
        depth = min(depth, path[-1].end) if path else 0
        kept_tokens = depth
        while depth < len(tokens) and (not path or depth == path[-1].end):
            node = (path[-1].children if path else self._roots).get(int(tokens[depth]))
            if node is None:
                break
            path.append(node)
            depth += common_length(node.tokens, tokens[depth:])
        if added := path[kept:]:
            self._path_tokens = np.concatenate([self._path_tokens[:kept_tokens], *(node.tokens for node in added)])
            self._path_slots = np.concatenate([self._path_slots[:kept_tokens], *(node.slots for node in added)])
        return depth

    def _split(self, node: _CacheNode, depth: int) -> _CacheNode:
        """A node of just the tokens before `depth`. The rest keeps its age."""
        length = depth - node.start
        # Copies, as a view would keep an evicted branch's memory.
        upper = _CacheNode(node.start, node.tokens[:length].copy(), node.slots[:length].copy(), node.siblings)
        node.siblings[int(upper.tokens[0])] = upper
        node.start = depth
        node.tokens = node.tokens[length:]
        node.slots = node.slots[length:]
        node.siblings = upper.children
        upper.children[int(node.tokens[0])] = node
        return upper

    def _allocate(self, count: int) -> Slots:
        while self._free_count < count and self._by_last_use:
            oldest, _ = self._by_last_use.popitem(last=False)
            del oldest.siblings[int(oldest.tokens[0])]
            self._free[self._free_count : self._free_count + len(oldest.slots)] = oldest.slots
            self._free_count += len(oldest.slots)
        count = min(count, self._free_count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count].copy()
