"""Catches the calls of neve's ops."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class RunKernelsOn(TorchDispatchMode):
    """Runs the kernels for tests whose tensors stay on the CPU.

    Under compute-sanitizer every allocation and launch is slow. This way only neve's own reach the GPU, and each
    tensor there is an allocation of its own, whose bounds the sanitizer knows.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        # float64 is for references.
        if op.namespace != "neve" or not tensors[0].is_cpu or any(x.dtype == torch.float64 for x in tensors):
            return op(*args, **(kwargs or {}))
        copies = {}

        def moved(tensor):
            """Whole storages move, so that views keep their strides, offsets and aliases."""
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = _bytes_of(tensor).to(self.device, copy=True)
            view = torch.empty(0, dtype=tensor.dtype, device=self.device)
            return view.set_(
                copies[storage.data_ptr()].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )

        results = op(*(moved(x) if isinstance(x, torch.Tensor) else x for x in args))
        for spec, tensor in zip(op._schema.arguments, args, strict=True):
            if spec.is_write and tensor is not None:
                _bytes_of(tensor).copy_(copies[tensor.untyped_storage().data_ptr()])
        return results and tuple(result.cpu() for result in results)


class OpRecorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "neve":
            return op(*args, **(kwargs or {}))
        self.op, self.args = op, [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
        return op(*args)


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
