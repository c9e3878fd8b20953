"""Loads the kernel, from a bundle or through the JIT, and runs it if there is a GPU."""

import torch
from kernels import SOFTSIGN

module = SOFTSIGN.load(dtype="float32")
if torch.cuda.is_available():
    x = torch.tensor([-3.0, 0.0, 1.0], device="cuda")
    module.softsign(x, out := torch.empty_like(x))
    print(out.tolist())
else:
    print("softsign is loaded, but there is no GPU to run it on")
