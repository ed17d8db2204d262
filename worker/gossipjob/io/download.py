"""Copies between a GPU and pinned host memory, so that no step waits for one."""

from functools import cache

import torch
from torch import Tensor


class Download:
    """Host copies of tensors. Those that will not change again can go `aside`, beside the next step."""

    def __init__(self, *tensors: Tensor, aside: bool = False) -> None:
        self._copies = [tensor.detach() for tensor in tensors]
        self._copied = None
        if gpu := next((tensor.device for tensor in tensors if tensor.is_cuda), None):
            stream = torch.cuda.current_stream(gpu)
            if aside:
                training, stream = stream, _side_stream(gpu, "down")
                stream.wait_stream(training)
                for tensor in tensors:
                    tensor.record_stream(stream)  # or its memory could be reused before the copy
            with torch.cuda.stream(stream):
                self._copies = [tensor.to("cpu", non_blocking=True) for tensor in self._copies]
            self._copied = stream.record_event(torch.cuda.Event(blocking=True))

    @property
    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies


def upload(pinned: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`, for which only the calling thread waits. Its user must `record_stream` it."""
    if device.type != "cuda":
        return pinned.to(device)
    with torch.cuda.stream(stream := _side_stream(device, "up")):
        copy = pinned.to(device, non_blocking=True)
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
    return copy


@cache
def _side_stream(gpu: torch.device, direction: str) -> torch.cuda.Stream:
    """One for each direction, as a download waits for the step, and an upload need not."""
    return torch.cuda.Stream(gpu)
