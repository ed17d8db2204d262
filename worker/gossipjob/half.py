"""Half-weights mode: the model computes in half precision, and the optimizer updates fp32 masters.

The script's own parameters become the masters, so its optimizer and scheduler need no change.
"""

import torch
from torch import Tensor, nn


class HalfWeights:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        halves: dict[Tensor, nn.Parameter] = {}  # by master, so that tied parameters stay tied
        self._places: list[tuple[nn.Module, str, nn.Parameter]] = []
        for module in model.modules():
            if "Norm" in type(module).__name__:  # by name, to cover other libraries' norm layers too
                continue
            for name, master in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if master.dtype != torch.float32:
                    continue
                if master not in halves:
                    halves[master] = nn.Parameter(master.detach().to(dtype), master.requires_grad)
                    if not master.requires_grad:
                        master.data = master.data.cpu()  # kept only to be saved whole
                setattr(module, name, halves[master])
                self._places.append((module, name, master))
        self.masters: dict[Tensor, Tensor] = {half: master for master, half in halves.items()}

    def collect_gradients(self) -> None:
        """Move one micro-batch's gradients to the masters. Summed in half, small ones would vanish."""
        for half, master in self.masters.items():
            if half.grad is not None:
                master.grad = half.grad.float() if master.grad is None else master.grad.add_(half.grad)
                half.grad = None

    def restore(self) -> None:
        """Give the model its fp32 parameters back."""
        for module, name, master in self._places:
            master.data = master.data.to(getattr(module, name).device)
            setattr(module, name, master)
