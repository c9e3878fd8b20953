"""Block masks for a batch of equal lengths."""

import torch


def draw_blocks(batch, size, kept=0.5):
    (queries, heads, _), keys = batch.q[0].shape, len(batch.k[0])
    shape = len(batch.q), heads, -(-queries // size), -(-keys // size)
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < kept).to(batch.q[0].device)


def for_each_key(blocks, size, batch):
    shown = blocks.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., : len(batch.q[0]), : len(batch.k[0])]
    return shown.expand(len(batch.q), -1, -1, -1)
