"""`sgl_kernel.sampling`, whose samplers are FlashInfer's. In March 2025 they took uniform numbers second."""

from torch import Tensor

from neve.compat.flashinfer import sampling
from neve.compat.sgl_kernel import march_2025


def top_k_renorm_probs(probs: Tensor, top_k: int | Tensor) -> Tensor:
    return sampling.top_k_renorm_probs(probs.float(), top_k)


top_k_mask_logits = sampling.top_k_mask_logits
top_k_top_p_sampling_from_logits = sampling.top_k_top_p_sampling_from_logits
top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs = sampling.top_p_renorm_probs

min_p_sampling_from_probs = march_2025.either_sampler(sampling.min_p_sampling_from_probs, "min_p")
top_p_sampling_from_probs = march_2025.either_sampler(sampling.top_p_sampling_from_probs, "top_p")
top_k_top_p_sampling_from_probs = march_2025.either_sampler(sampling.top_k_top_p_sampling_from_probs, "top_k", "top_p")
