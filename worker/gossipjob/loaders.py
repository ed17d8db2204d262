"""Takes a script's DataLoader apart, so that `gossip.batches` can build its like around the job's plan."""

from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from gossipjob.errors import GossipError

_KEPT = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments with which `gossip.batches` gives batches like the loader's."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise _refusal(f"{type(loader).__name__} has an `__iter__` of its own, which would be left out")
    arguments = {name: getattr(loader, name) for name in ("dataset", "batch_size", "drop_last", *_KEPT)}
    if isinstance(loader.dataset, IterableDataset):
        return arguments
    batcher: Any = loader.batch_sampler
    if batcher is None:
        raise _refusal("its batch_size is None")
    if type(batcher) is not BatchSampler:
        raise _refusal(f"its batch_sampler is a {type(batcher).__name__}")
    order = _order_of(batcher.sampler, loader.dataset)
    return arguments | {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last} | order


def _order_of(sampler: Any, dataset: Any) -> dict[str, Any]:
    """Only a sampler that takes all samples alike can be replaced without changing what is learnt."""
    source: Any
    if type(sampler) is DistributedSampler:  # not a subclass, which may weigh or group them
        source, order = sampler.dataset, {"shuffle": sampler.shuffle, "seed": sampler.seed}
    elif isinstance(sampler, RandomSampler) or type(sampler) is SequentialSampler:
        source, order = sampler.data_source, {"shuffle": isinstance(sampler, RandomSampler)}
    else:
        raise _refusal(f"its sampler is a {type(sampler).__name__}")
    if len(source) != len(dataset):
        raise _refusal("its sampler covers a part of the dataset")
    return order


def _refusal(cause: str) -> GossipError:
    return GossipError(
        f"gossip.batches cannot share out this DataLoader, as {cause}. For a part of the data, give it a "
        "torch.utils.data.Subset. Otherwise iterate over the loader yourself until gossip.done, and seed its "
        "sampler with gossip.rank and gossip.job_step."
    )
