"""Runs a function of tensors as a few fused kernels, or as it stands where nothing can compile it."""

import logging
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import torch
from torch.fx.experimental import _config
from torch.utils._pytree import tree_leaves

log = logging.getLogger("gossipjob")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Fused(Generic[Arguments, Result]):
    """Every tensor that the function takes has a block a row, and one kernel serves any number of rows."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._plain = function
        self._current = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            # Neither the script's mode nor sizes that match by chance must call for another kernel.
            with torch.no_grad(), _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                return self._current(*arguments, **options)
        except torch._dynamo.exc.TorchDynamoException as error:  # before any kernel ran
            log.warning("mixing is not fused, and so slower: %s", str(error).strip().partition("\n")[0])
            self._current = self._plain
            return self._plain(*arguments, **options)
