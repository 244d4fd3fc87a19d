"""A sampler that looks at each row's settings, and so never sorts a vocabulary that it need not."""

import torch
from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.sampling import Draw, Penalty, adjusted_logits, gumbel_noise, noise_keys, truncate


def sample(
    logits: Tensor, draw: Draw, codebook: int, penalty: Penalty | None, allowed: Tensor | None
) -> Tensor:
    active = penalty if penalty is not None and bool((penalty.factor != 1).any()) else None
    scores = adjusted_logits(logits, draw, active, allowed)
    tokens = scores.argmax(-1)
    vocabulary = scores.shape[1]
    keys = None
    for row, temperature in enumerate(draw.temperature.tolist()):
        if temperature == 0:
            continue
        keys = noise_keys(draw, codebook) if keys is None else keys
        one = slice(row, row + 1)
        line, top_k = scores[row], int(draw.top_k[row])
        ids = torch.arange(vocabulary)
        if 0 < top_k < vocabulary:
            ids = ids[line >= line.topk(top_k).values[-1]]
        kept = ((line[ids] - line.max()) / temperature)[None]
        if draw.top_p[row] < 1:
            kept = truncate(kept, torch.zeros(1, dtype=torch.int64), draw.top_p[one])
        tokens[row] = ids[(kept + gumbel_noise(keys[one], ids)).argmax()]
    if penalty is not None:
        penalty.mark(tokens)
    return tokens


HOST_SAMPLER = Kernel("cpu", sample, capturable=False)
