"""Brings tensors to the host without making the host wait for the GPU."""

import torch
from torch import Tensor


class Download:
    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        self._copied = None
        if device := next((tensor.device for tensor in tensors if tensor.is_cuda), None):
            self._copied = torch.cuda.Event(blocking=True)
            self._copied.record(torch.cuda.current_stream(device))

    @property
    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies
