"""Picks a token from a row of logits. It keeps no state, so a sequence can resume on any rank."""

import itertools
import math
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.constraint import TokenMask
from fastdeploy_dp.engine.scheduler import Sequence
from fastdeploy_dp.ipc.messages import Logprobs, Sampling, ThinkingLimit

Scores = NDArray[np.floating[Any]]

# Scores are clipped to this. It exceeds any real score, and twice as much still fits in a float32.
_LIMIT = 1e30
# A think block stays open for up to this many tokens past its limit, if a grammar must finish a character.
_THINKING_GRACE = 8
_GROUPS = 512  # sorting a vocabulary for top_k is slow, so we first take the maxima of this many groups
_SMALLEST_WEIGHT = float(np.finfo(np.float32).tiny)


class NonFiniteLogits(Exception):
    """The model has produced NaN or an infinity, so any token would be arbitrary."""


def pick_token(logits: Scores, sequence: Sequence, allowed: TokenMask | None = None) -> int:
    """Raises NonFiniteLogits."""
    sampling = sequence.sampling
    _check(logits)
    limit = sampling.thinking_limit
    if limit and _is_over(limit, sequence) and (allowed is None or allowed[limit.closing]):
        return limit.closing
    # Extreme settings may overflow. That is harmless: the clipping and `exp` turn infinities into numbers.
    with np.errstate(all="ignore"):
        scores = _apply_bias_and_penalties(logits, sequence)
        if allowed is not None:
            # The floor lets a stop token that `min_tokens` masked be picked if the grammar allows no other.
            scores = np.where(allowed, np.maximum(scores, -2 * _LIMIT), -np.inf)
        if not sampling.temperature > 0:
            return int(scores.argmax())
        return _sample(scores, sampling, _uniforms(sampling.seed, sequence.generated))


def _sample(scores: Scores, sampling: Sampling, uniforms: Iterator[float]) -> int:
    """Samples exactly, but seldom weighs the whole vocabulary. The best token's weight is 1."""
    size, best = len(scores), float(scores.max())
    temperature = min(max(sampling.temperature, 1 / _LIMIT), _LIMIT)

    def weigh(scores: Scores) -> Scores:
        return np.exp((scores - best) / temperature)

    if 0 < sampling.top_k <= _GROUPS <= size:  # at least top_k tokens reach the top_k-th best of the maxima
        maxima = scores[: size // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        tokens = (scores >= np.partition(maxima, -sampling.top_k)[-sampling.top_k]).nonzero()[0]
        weights = weigh(scores[tokens])
        kept = _within_limits(weights, sampling)
        return int(tokens[kept[_draw(weights[kept], next(uniforms))]])

    # Rejection sampling. A token below the floor weighs less than 1 / size. It is proposed as if it weighed
    # that much, and accepted in proportion to its true weight.
    floor = best - temperature * math.log(size)
    likely = (scores >= floor).nonzero()[0]
    weights = weigh(scores[likely])
    while (index := _draw(weights, next(uniforms), extra=1)) == len(likely):
        token = int(next(uniforms) * size)
        if scores[token] < floor and next(uniforms) < size * weigh(scores[token]):
            break
    else:
        token = int(likely[index])
    # A token that passes the limits among the likely ones also passes them among all.
    has_limits = sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0
    if not has_limits or index in _within_limits(weights, sampling):
        return token
    kept = _within_limits(weights := weigh(scores), sampling)
    return token if token in kept else int(kept[_draw(weights[kept], next(uniforms))])


def _draw(weights: Scores, share: float, extra: float = 0) -> int:
    """The index of the weight in which that share of the sum ends. `extra` is one more weight at the end."""
    cumulative = weights.cumsum(dtype=np.float64)
    total = cumulative[-1] + extra
    return int(cumulative.searchsorted(min(share * total, math.nextafter(total, 0)), "right"))


def score_token(logits: Scores, token: int, alternatives: int) -> Logprobs:
    """The log-probabilities of `token` and of the best `alternatives`, before any sampling setting."""
    _check(logits)
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = []
    if (count := min(alternatives, len(logits))) > 0:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
        top = [(int(index), float(logprobs[index])) for index in best]
    return Logprobs(float(logprobs[token]), top, 1 + int(np.count_nonzero(logits > logits[token])))


def _check(logits: Scores) -> None:
    if not (logits.min() >= -_LIMIT and logits.max() <= _LIMIT):  # NaN fails every comparison
        raise NonFiniteLogits("the model produced logits that are not finite")


def _is_over(limit: ThinkingLimit, sequence: Sequence) -> bool:
    if not 0 <= sequence.generated - limit.tokens < _THINKING_GRACE:
        return False
    output = sequence.tokens[sequence.prompt_length :]
    return limit.closing not in output and (limit.opening is None or limit.opening in output)


def _apply_bias_and_penalties(logits: Scores, sequence: Sequence) -> Scores:
    sampling = sequence.sampling
    penalised = sampling.presence_penalty or sampling.frequency_penalty
    too_early = sequence.generated < sampling.min_tokens
    if not (sampling.logit_bias or penalised or too_early or sampling.repetition_penalty != 1):
        return logits
    scores = logits.copy()

    def change(tokens: Any, values: Scores) -> None:
        scores[tokens] = np.fmin(np.fmax(values, -_LIMIT), _LIMIT)  # unlike `clip`, this also replaces NaN

    if biased := list(sampling.logit_bias):
        change(biased, scores[biased] + list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        values = scores[seen := np.array(sequence.tokens)].astype(np.float64)
        change(seen, np.where(values > 0, values / penalty, values * penalty))
    if penalised and sequence.generated:
        produced, counts = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
        change(produced, scores[produced] - (sampling.presence_penalty + sampling.frequency_penalty * counts))
    # If every token is a stop token, masking them would leave nothing to pick.
    if too_early and len(sequence.stop_ids) < len(scores):
        scores[list(sequence.stop_ids)] = -np.inf
    return scores


def _within_limits(weights: Scores, sampling: Sampling) -> NDArray[np.intp]:
    """The indices of the weights that pass min_p, top_k and top_p, in that order. The largest weight is 1."""
    cutoff = max(_SMALLEST_WEIGHT, min(sampling.min_p, 1))
    if 0 < sampling.top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -sampling.top_k)[-sampling.top_k]))
    if sampling.top_p >= 1:
        return (weights >= cutoff).nonzero()[0]
    total = float((weights[weights >= cutoff] if cutoff > _SMALLEST_WEIGHT else weights).sum())
    negligible = (1 - sampling.top_p) * total / len(weights)  # all below it weigh less than what is cut
    indices = (weights >= max(cutoff, min(negligible, 1))).nonzero()[0]
    ranked = np.sort(candidates := weights[indices])[::-1]
    last = int(ranked.cumsum(dtype=np.float64).searchsorted(sampling.top_p * total))
    return indices[candidates >= float(ranked[min(last, len(ranked) - 1)])]


def _uniforms(seed: int, position: int) -> Iterator[float]:
    """Numbers in [0, 1) that depend only on the seed and the token's position in the output."""
    for number in itertools.count():
        digest = blake2b(f"{seed} {position} {number}".encode(), digest_size=8).digest()
        yield (int.from_bytes(digest, "little") >> 11) / 2**53
