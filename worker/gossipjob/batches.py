"""Feeds a worker its share of a dataset. The plan says which batches; a DataLoader loads them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import lru_cache
from itertools import count
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gossipjob.errors import GossipError
from gossipjob.rules.ledger import Ledger
from gossipjob.rules.membership import Member
from gossipjob.rules.plan import Done, Plan
from gossipjob.settings import Settings


class View(Protocol):
    """The job as of the last step, which is the same to every process of a worker."""

    me: Member
    members: list[Member]

    @property
    def ledger(self) -> Ledger: ...


class Feed:
    """This worker's place in one dataset's sequence of batches.

    Each process of the worker draws a batch for every one of them, and loads only its own. They draw from
    the same view, so they agree without a message.
    """

    def __init__(self, view: View, settings: Settings, key: str) -> None:
        self.samples = 0  # given to the script since its last step
        self._view = view
        self._process, self._processes = settings.process, settings.processes
        self._key = key
        self._held: dict[int, int] = {}  # drawn and not yet trained on, with the job's time then
        self._given: list[int] = []  # those of them that the script has
        self._drawn_at: int | None = None  # of the last step's oldest batch
        self._delays: deque[int] = deque(maxlen=8)  # from a batch's draw until the job had it, of late

    @property
    def done(self) -> Done:
        return self._view.ledger.data.get(self._key, Done())

    def draw(self) -> tuple[int, list[int]]:
        """This process's next batch, and those of all the worker's processes."""
        view, done, numbers = self._view, self.done, []
        plan = Plan(view.me, view.members, view.ledger.workers, self._processes)
        if self._drawn_at is not None:  # only now does `done` hold what peers did during that step
            self._delays.append(len(done) - self._drawn_at)
            self._drawn_at = None
        # Steps vary, so expect a long one; but the longest may have been an evaluation.
        long_delay = min(sorted(self._delays)[-2:], default=0)
        # Twice that, as a fast peer's news may be a whole step old: it tells most when an exchange begins.
        delay = max(2 * long_delay, (len(self._held) + self._processes) * len(view.members))
        for _ in range(self._processes):
            numbers.append(plan.draw(done, self._held, delay))
            self._held[numbers[-1]] = len(done)
        return numbers[self._process], numbers

    def give(self, numbers: list[int], samples: int) -> None:
        self._given += numbers
        self.samples += samples

    def put_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self._held[number]

    def trained(self) -> list[int]:
        """The batches that the step just taken was of."""
        given, self._given, self.samples = self._given, [], 0
        if given:
            self._drawn_at = min(self._held.pop(number) for number in given)
        return given


class Feeds:
    """Every dataset that the script draws from, under keys that are the same on all workers."""

    def __init__(self, view: View, settings: Settings) -> None:
        self.by_key: dict[str, Feed] = {}
        self._view, self._settings = view, settings
        self._readers: WeakValueDictionary[str, Iterator[Any]] = WeakValueDictionary()
        self._datasets: dict[str, object] = {}

    def load(
        self, dataset: Any, batch_size: int | None, shuffle: bool = True, seed: int = 0, **options: Any
    ) -> Iterator[Any]:
        if unusable := options.keys() & {"sampler", "batch_sampler", "in_order"}:
            raise GossipError(f"gossip.batches decides the order, so it takes no `{min(unusable)}`.")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            key = self._key(dataset, f"stream/{batch_size}")
            reader = _from_stream(DataLoader(_as_stream(dataset), batch_size, **options), self.by_key[key])
        elif isinstance(dataset, Sized) and isinstance(batch_size, int) and batch_size > 0:
            order = _Order(
                len(dataset), batch_size, options.pop("drop_last", False), seed if shuffle else None
            )
            key = self._key(dataset, order.name)
            reader = _from_map(dataset, order.samples, self.by_key[key], options)
        else:
            raise GossipError(
                f"gossip.batches needs a dataset with a length and a batch_size, not {batch_size}."
            )
        self._readers[key] = reader
        return reader

    def _key(self, dataset: object, name: str) -> str:
        """A new call goes on where the last of its kind left off, unless that still reads another dataset."""
        keys = (f"{name}/{number}" for number in count())
        key = next(key for key in keys if key not in self._readers or self._datasets[key] is dataset)
        self._datasets[key] = dataset
        self.by_key.setdefault(key, Feed(self._view, self._settings, key))
        return key


class _Order:
    """Which samples each numbered batch holds. With no seed, they are in the dataset's order."""

    def __init__(self, size: int, batch_size: int, drop_last: bool, seed: int | None) -> None:
        self._size, self._batch_size, self._seed = size, batch_size, seed
        self._batches = size // batch_size if drop_last else -(-size // batch_size)
        if not self._batches:
            raise GossipError(f"the dataset has {size} samples, too few for a batch of {batch_size}.")
        self.name = f"{size}/{self._batches}/{batch_size}/{seed}"
        self._permutation = lru_cache(maxsize=2)(self._permute)

    def samples(self, number: int) -> list[int]:
        epoch, batch = divmod(number, self._batches)
        span = slice(batch * self._batch_size, (batch + 1) * self._batch_size)
        if self._seed is None:
            return list(range(self._size)[span])
        return self._permutation(self._seed * 1_000_003 + epoch)[span].tolist()

    def _permute(self, seed: int) -> Tensor:
        return torch.randperm(self._size, generator=torch.Generator().manual_seed(seed), device="cpu")


def _from_map(
    dataset: Any, samples: Callable[[int], list[int]], feed: Feed, options: dict[str, Any]
) -> Iterator[Any]:
    loading: deque[tuple[list[int], int]] = deque()

    def sampler() -> Iterator[list[int]]:
        while True:
            own, numbers = feed.draw()
            loading.append((numbers, len(indices := samples(own))))
            yield indices

    try:
        for batch in DataLoader(dataset, batch_sampler=sampler(), **options):
            feed.give(*loading.popleft())
            yield batch
    finally:
        feed.put_back(number for numbers, _ in loading for number in numbers)


def _from_stream(loader: DataLoader[Any], feed: Feed) -> Iterator[Any]:
    """Every worker reads the whole stream. It keeps what it skips until someone has trained on that."""

    def epochs() -> Iterator[Any]:
        yielded = True
        while yielded:  # a generator is empty the second time
            yielded = False
            for batch in loader:
                yielded = True
                yield batch

    source, position = epochs(), 0
    skipped: dict[int, Any] = {}
    while True:
        (own, numbers), done = feed.draw(), feed.done
        skipped = {key: batch for key, batch in skipped.items() if key not in done}
        if any(number < position and number not in skipped for number in numbers):
            source, position = epochs(), 0  # the job has dropped work that had covered it
        while not all(number in skipped for number in numbers):
            try:
                batch = next(source)
            except StopIteration:
                feed.put_back(numbers)
                if not position:
                    raise GossipError("the stream given to gossip.batches is empty.") from None
                return
            if position not in done:
                skipped[position] = batch
            position += 1
        feed.give(numbers, loader.batch_size or 1)
        yield {number: skipped.pop(number) for number in numbers}[own]


def _as_stream(samples: Iterable[Any]) -> IterableDataset[Any]:
    return samples if isinstance(samples, IterableDataset) else _Stream(samples)


class _Stream(IterableDataset[Any]):
    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        if (loader := torch.utils.data.get_worker_info()) and loader.num_workers > 1:
            raise GossipError("each DataLoader worker would repeat this stream. Use num_workers=0 or 1.")
        return iter(self._samples)
