"""Which pages of the cache are in use, and which hold the start of a prompt."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def name_pages(prompts: Iterable[np.ndarray]) -> list[list[int]]:
    """A number for each whole page of each prompt, equal where all tokens up to its end are."""
    known: dict[tuple[int, bytes], int] = {}

    def name(before: int, tokens: np.ndarray) -> int:
        return known.setdefault((before, tokens.tobytes()), len(known))

    whole = (p[: len(p) - len(p) % PAGE_SIZE].reshape(-1, PAGE_SIZE) for p in prompts)
    return [list(itertools.accumulate(pages, name, initial=-1))[1:] for pages in whole]


class PagePool:
    """A page with a name may have several users. It keeps its name until it is taken again."""

    def __init__(self, size: int):
        self._users = [0] * size
        self._idle = collections.OrderedDict.fromkeys(range(size))  # in the order to take them
        self._page_of: dict[int, int] = {}
        self._name_of: dict[int, int] = {}

    @property
    def available(self) -> int:
        return len(self._idle)

    def find(self, names: Sequence[int]) -> list[int]:
        """The pages of as many of the first names as are there."""
        return [self._page_of[n] for n in itertools.takewhile(self._page_of.__contains__, names)]

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def take(self, name: int | None = None) -> int:
        page, _ = self._idle.popitem(last=False)
        self._users[page] = 1
        if page in self._name_of:
            del self._page_of[self._name_of.pop(page)]
        if name is not None and name not in self._page_of:
            self._page_of[name], self._name_of[page] = page, name
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prompt's first pages serve most, so they stay longest.
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._name_of)
