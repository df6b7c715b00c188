"""Picks a token from a row of logits. It keeps no state, so a sequence can resume on any rank."""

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
        weights = np.exp((scores.astype(np.float64) - scores.max()) / min(sampling.temperature, _LIMIT))
    candidates = np.flatnonzero(weights >= _cutoff(weights, sampling))
    cumulative = np.cumsum(weights[candidates])
    draw = _uniform(sampling.seed, sequence.generated) * cumulative[-1]
    return int(candidates[np.searchsorted(cumulative, draw)])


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
    scores: Scores = logits.astype(np.float64)
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if penalised and sequence.generated:
        produced, counts = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
        scores[produced] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    scores = np.fmin(np.fmax(scores, -_LIMIT), _LIMIT)  # unlike `clip`, this also replaces NaN
    # If every token is a stop token, masking them would leave nothing to pick.
    if too_early and len(sequence.stop_ids) < len(scores):
        scores[list(sequence.stop_ids)] = -np.inf
    return scores


def _cutoff(weights: Scores, sampling: Sampling) -> float:
    """The smallest weight that passes min_p, top_k and top_p, in that order. The largest weight is 1."""
    cutoff = max(float(np.finfo(np.float64).tiny), min(sampling.min_p, 1))
    if 0 < sampling.top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -sampling.top_k)[-sampling.top_k]))
    if sampling.top_p < 1:
        ranked = np.sort(weights[weights >= cutoff])[::-1]
        cumulative = np.cumsum(ranked)
        cutoff = float(ranked[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])])
    return cutoff


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends only on the seed and the token's position in the output."""
    digest = blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
