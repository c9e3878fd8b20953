"""Real models, and what is recorded of them for machines that cannot download them."""

import os
from pathlib import Path

import torch

SMOLLM2 = os.environ.get("NEVE_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def recording(name, record):
    """What `record` returns, kept in the folder NEVE_TEST_RECORDINGS if that is set."""
    if not (folder := os.environ.get("NEVE_TEST_RECORDINGS")):
        return record()
    path = Path(folder, f"{name}.pt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(record(), path)
    return torch.load(path)
