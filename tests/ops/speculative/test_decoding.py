"""Speculation with a whole, tiny model: one layer of attention over a paged cache."""

import torch

import neve
from tests.support.sampling import noise

VOCABULARY, DIM, PAGE, PROMPT, STEPS = 50, 64, 16, 5, 24
PARENTS = [-1, 0, 0, 0, 2, 2, 3, 5]


class Model:
    def __init__(self, device):
        self.device = device
        self.tokens, self.places = (noise(200, 3, 1, DIM, seed=seed).to(device) for seed in (1, 2))
        self.head = noise(DIM, VOCABULARY, seed=3).to(device)
        self.caches = torch.full((2, 4, PAGE, 1, DIM), torch.nan, dtype=torch.float16, device=device)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def logits(self, tokens, positions, first_slot, tree_mask=None):
        q, k, v = (self.tokens[tokens] + self.places[positions]).half().unbind(1)
        end = first_slot + len(tokens)
        neve.append_kv_(*self.caches, k, v, torch.arange(first_slot, end, device=self.device))
        lengths = {"kv_lens": self.tensor([end]), "q_offsets": self.tensor([0, len(tokens)])}
        out = neve.paged_attention(q, *self.caches, self.tensor([[0, 1, 2, 3]]), **lengths, tree_mask=tree_mask)
        return out[:, 0].float() @ self.head

    def extend(self, text, first):
        return self.logits(self.tensor(text[first:]), torch.arange(first, len(text), device=self.device), first)


def test_a_tree_draft_gives_the_tokens_of_greedy_decoding(device):
    model, greedy = Model(device), list(range(PROMPT))
    model.extend(greedy[:-1], 0)
    for _ in range(STEPS + 4):
        greedy.append(model.extend(greedy, len(greedy) - 1).argmax().item())
    assert len(set(greedy[PROMPT:])) > 8

    model, text, parents, counts = Model(device), greedy[:PROMPT], torch.tensor(PARENTS, device=device), []
    model.extend(text[:-1], 0)
    while len(text) < PROMPT + STEPS:
        root = len(text) - 1
        positions, tree_mask = neve.build_draft_tree(parents, model.tensor([root + len(PARENTS)]))
        # The right tokens lie along nodes 2, 5 and 7, to a depth that changes from step to step.
        right = model.tensor([node in (0, 2, 5, 7)[: 1 + len(counts) % 4] for node in range(len(PARENTS))])
        drafted = (model.tensor(greedy)[positions] + ~right * torch.arange(len(PARENTS), device=device)) % VOCABULARY
        logits = model.logits(drafted, positions, root, tree_mask)
        tokens, accepted, nodes = neve.verify_draft(logits[None], drafted[None], parents=parents, temperature=0)
        counts.append(accepted.item())
        kept, slots = nodes[0, : counts[-1] + 1], model.caches.flatten(1, 2)
        slots[:, root : root + len(kept)] = slots[:, root + kept]
        text += tokens[0, : len(kept)].tolist()
    assert text == greedy[: len(text)]
    assert counts == [step % 4 for step in range(len(counts))]
