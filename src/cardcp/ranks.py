"""The processes that share a job. All run the same code, and agree through these methods.

A Lightning strategy carries the gradients, but exists only inside a Trainer. These methods serve
before, between and without Trainers. With one process each is a plain call.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch import distributed

from cardcp.errors import CardcpError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks.

    Attributes:
        rank: From 0. The first writes every file.
        size: How many there are.
        local: Its rank on its own machine, which chooses its GPU.
        group: A weak reference to the Gloo process group of these methods, if there is one.
    """

    rank: int = 0
    size: int = 1
    local: int = 0
    group: Any = None

    def all_gather(self, own: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, own, self.group())
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all their results.

        Bad input or a disk error on one rank is raised on all, so that the first can clean up.
        """
        try:
            own = work()
        except (CardcpError, OSError) as error:
            self.all_gather(error)
            raise
        results = self.all_gather(own)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone, and return its result on all."""
        return self.each(lambda: [] if self.rank else [work()])[0][0]

    def only_first(self, work: Callable[[], T]) -> T | None:
        """Like `first`, but the result is not sent: the other ranks get None."""
        own: list[T] = []
        self.first(lambda: own.append(work()))
        return own[0] if own else None

    def first_then_rest(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, the others after the first has made any files it needs."""
        own: list[T] = []
        self.first(lambda: own.append(work()))
        self.each(lambda: own.append(work()) if self.rank else None)
        return own[0]

    def mine(self, items: Iterable[T]) -> Iterator[T]:
        """Deal the items out in turn, and yield this rank's."""
        return islice(items, self.rank, None, self.size)

    def gathered(self, own: Iterator[T]) -> Iterator[T]:
        """From each rank's results for `mine`, yield every item's result in order, on all ranks."""
        while turn := [item for some in self.each(lambda: list(islice(own, 1))) for item in some]:
            yield from turn

    def to_first(self, own: Iterator[T]) -> Iterator[T]:
        """Like `gathered`, but only the first rank gets the results. All must iterate it."""
        item: list[T] = []

        def advance() -> int:
            item[:] = islice(own, 1)
            return len(item)

        while any(self.each(advance)):
            turn = [] if self.rank else [item] * self.size
            if self.size > 1:
                distributed.gather_object(item, turn or None, 0, self.group())
            yield from (result for some in turn for result in some)

    def map(self, work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Like the built-in, with the items shared among the ranks."""
        return self.gathered(map(work, self.mine(items)))

    def write(
        self, file: Callable[[], AbstractContextManager[Callable[[T], object]]], chunks: Iterable[T]
    ) -> None:
        """Append the chunks to a file on the first rank. All ranks iterate, to make them."""
        with ExitStack() as stack:
            append = self.only_first(lambda: stack.enter_context(file()))
            for chunk in chunks:
                self.only_first(partial(append or _nothing, chunk))
            self.first(stack.close)


def _nothing(chunk: object) -> None:
    """Stands in for a writer on the ranks that have none."""
