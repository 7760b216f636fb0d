"""Samples next tokens on the GPU. A row's token depends only on its own logits, sampling parameters and key."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FUSED_VOCABULARY = 16384  # the most logits that the sampling kernel holds in one program's registers


class LogitsProcessor(Protocol):
    """One job's hook on the logits, as for a grammar, a penalty or logprobs. It runs before the temperature.

    Neither method should wait for the GPU, which is in a decode step meanwhile. Both may be called for a few tokens
    past the end of the answer.
    """

    def __call__(self, logits: Tensor) -> Tensor:
        """Takes the next token's logits, (vocabulary,) in float32, and returns those to sample from."""

    def accept(self, token: int) -> None:
        """Is told the token that was sampled."""


def random_keys(seed: int | list[int], count: int) -> NDArray[np.int64]:
    """Returns one random key for each token to sample."""
    return np.random.default_rng(seed).integers(-(2**63), 2**63, count)


def gumbel(keys: Tensor, salts: Tensor) -> Tensor:
    """Returns Gumbel noise (rows, vocabulary) by hashing each row's key with each token's salt (SplitMix64)."""
    if keys.is_cuda:
        from stages.ar.kernels import sampling

        return sampling.gumbel(keys, salts)
    x = keys[:, None] ^ salts
    x = (x ^ ((x >> 30) & (2**34 - 1))) * -4658895280553007687
    x = (x ^ ((x >> 27) & (2**37 - 1))) * -7723592293110705685
    uniform = (((x >> 41) & (2**23 - 1)).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def sample(logits: Tensor, noise: Tensor, temperature: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Applies temperature, then top-k, then top-p, as transformers does. Each parameter is (rows, 1).

    It uses the Gumbel-max trick. Unlike inverse-CDF sampling, rounding changes its result only when the best two
    candidates are nearly tied.
    """
    if logits.is_cuda and logits.shape[1] <= FUSED_VOCABULARY:
        from stages.ar.kernels import sampling

        return sampling.sample(logits, noise, temperature, top_p, top_k)
    least = least_kept(logits.sort(descending=True).values, temperature, top_p, top_k)
    return torch.addcmul(logits, noise, temperature).masked_fill_(logits < least, -torch.inf).argmax(-1)


def least_kept(ranked: Tensor, temperature: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Takes logits in descending order, and returns each row's last that top-k and top-p keep, as (rows, 1)."""
    if ranked.is_cuda:
        from stages.ar.kernels import sampling

        return sampling.least_kept(ranked, temperature, top_p, top_k)
    ranked = ranked.float()
    beyond_k = torch.arange(ranked.shape[1], device=ranked.device) >= top_k
    # The cumulative sum is in fixed point, so its result does not depend on the order of the additions.
    probs = ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-5)).exp()
    weights = (probs * 2.0**40).long().masked_fill(beyond_k, 0)
    sums = weights.cumsum(-1)
    dropped = beyond_k | (sums - weights >= (sums[:, -1:].double() * top_p).long())
    dropped[:, 0] = False
    return ranked.masked_fill(dropped, torch.inf).amin(-1, keepdim=True)
