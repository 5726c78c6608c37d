"""A `Draw` carried out in plain torch: the definition that the tuned samplers are held to."""

import math

import numpy as np
import torch
from torch import Tensor

from inkstream.sampling.draw import NO_TOKEN, Draw, Drawn
from inkstream.sampling.noise import gumbel_noise


def draw_token(logits: Tensor, draw: Draw) -> Drawn:
    """Pick a token from one row of logits [V]."""
    logits = logits.float().cpu()
    if not logits.isfinite().all():
        return Drawn(NO_TOKEN)
    token = _choose(logits[: draw.vocabulary], draw) if draw.forced is None else draw.forced
    if draw.logprobs is None:
        return Drawn(token)
    logprobs = logits.double().log_softmax(-1)  # on Arm, a float32 sum of many drifts
    likeliest = _likeliest(logits[: draw.vocabulary], draw.logprobs)
    alternatives = list(zip(likeliest.tolist(), logprobs[likeliest].tolist(), strict=True))
    return Drawn(token, logprobs[token].item(), alternatives)


def _choose(logits: Tensor, draw: Draw) -> int:
    logits = _adjusted(logits, draw)
    if draw.temperature == 0:
        return int(logits.argmax())
    noise = torch.from_numpy(gumbel_noise(draw.key, draw.vocabulary))
    return int((_filtered(logits, draw) + noise).argmax())


def _adjusted(logits: Tensor, draw: Draw) -> Tensor:
    values = logits.numpy().copy()
    if (table := draw.adjustments) is not None:
        old, penalty = values[table["token"]], table["penalty"]
        values[table["token"]] = np.where(old > 0, old / penalty, old * penalty) + table["shift"]
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(values), bitorder="little")
        values[allowed == 0] = -math.inf
    return torch.from_numpy(values)


def _filtered(logits: Tensor, draw: Draw) -> Tensor:
    """Scores at the draw's temperature: 0 for the likeliest token, -inf for those dropped."""
    scores = (logits.double() - logits.max()) / draw.temperature
    if draw.top_k:
        scores[scores < scores.topk(draw.top_k).values[-1]] = -math.inf
    if draw.top_p < 1:
        ranked = scores.sort(descending=True).values
        mass = ranked.exp().cumsum(0)
        scores[scores < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = -math.inf
    if draw.min_p:
        scores[scores < math.log(draw.min_p)] = -math.inf
    return scores


def _likeliest(logits: Tensor, count: int) -> Tensor:
    floor = logits.topk(min(max(count, 1), len(logits))).values[-1]
    contenders = (logits >= floor).nonzero().flatten()
    return contenders[logits[contenders].argsort(descending=True, stable=True)[:count]]
