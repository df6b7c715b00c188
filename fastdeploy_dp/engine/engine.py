"""The built-in engine: requests in, tokens out, one step at a time."""

import gc
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.shared_pool import SharedPool
from fastdeploy_dp.cache.staging import private_pool
from fastdeploy_dp.cache.store import KvStore
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, eos_token_ids, read_spec
from fastdeploy_dp.config.builtin_options import builtin_options
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.engine.constraint import Constraint, GrammarCompiler, GrammarError, TokenMask
from fastdeploy_dp.engine.disk_cache import WeightCache, default_cache_dir
from fastdeploy_dp.engine.kernels.interface import Batch, BatchEntry, RemoteExperts, Tensor
from fastdeploy_dp.engine.kernels.loader import load_kernels
from fastdeploy_dp.engine.model import Decoder
from fastdeploy_dp.engine.sampler import NonFiniteLogits, pick_token, score_token
from fastdeploy_dp.engine.scheduler import Chunk, Scheduler, Sequence
from fastdeploy_dp.engine.speculation import CHEAP_ROWS
from fastdeploy_dp.engine.weights import Weights
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for
from fastdeploy_dp.ipc.messages import Failure, Generate, Load, Output, Sampling

# A row of logits is as long as the vocabulary, so they are computed this many rows at a time.
_LOGIT_ROWS = 64
# Seconds that a step waits for grammar masks. It can afford to wait longer if it had nothing to compute.
_MASK_WAIT = 0.001
_IDLE_MASK_WAIT = 0.01


class Engine:
    """Call `add` for each request, and `step` while `has_work`. Only one thread may use an engine.

    `on_phase` is told each phase of loading. `on_progress` is called regularly during loading and steps.
    `kv_cache_tokens` may be None only on a GPU, where the cache then takes most of the rank's memory.
    With a `store`, the cache lies in the node's KV file, and begins with what an earlier rank has left there.
    With expert parallelism, it loads only `held_experts`, and asks `remote_experts` for all experts' outputs.
    Raises ConfigError or StartupError.
    """

    def __init__(
        self,
        cfg: Config,
        folder: Path,
        *,
        device: str,
        threads: int,
        kv_cache_tokens: int | None,
        ranks_on_gpu: int = 1,
        on_phase: Callable[[str], None],
        on_progress: Callable[[], None],
        held_experts: Collection[int] | None = None,
        remote_experts: RemoteExperts | None = None,
        store: KvStore | None = None,
    ) -> None:
        spec = read_spec(folder)
        kv_blocks = None if kv_cache_tokens is None else blocks_for(kv_cache_tokens)
        if kv_blocks is not None:
            _max_model_len(cfg, spec, kv_blocks)  # refuses a bad limit before the slow loading
        on_phase("loading weights")
        weights = Weights(folder, spec, held_experts)
        cache_dir = Path(cfg.cache_dir).expanduser() if cfg.cache_dir else default_cache_dir()
        self._spec, self._is_on_gpu = spec, device == "gpu"
        self._weight_cache = WeightCache(cache_dir, folder, on_phase, on_progress)
        self._kernels = kernels = load_kernels(
            "gpu" if device == "gpu" else cfg.kernels,
            spec,
            weights.matrices,
            self._weight_cache,
            threads=threads,
            kv_blocks=kv_blocks,
            quantization=cfg.quantization,
            dtype=builtin_options(cfg).dtype,
            ranks_on_gpu=ranks_on_gpu,
            open_pool=store.open if store else private_pool,
        )
        self.kv_blocks = kernels.kv_blocks
        self.max_model_len = _max_model_len(cfg, spec, self.kv_blocks)
        on_phase("preparing kernels")
        self._model = Decoder(spec, kernels, weights, on_progress, remote_experts)
        self.expert_outputs = kernels.expert_outputs
        self.pool = (
            SharedPool(self.kv_blocks, store, kernels.kv_staging) if store else BlockPool(self.kv_blocks)
        )
        self.max_seqs = cfg.max_num_seqs or 64
        self._scheduler = Scheduler(
            self.pool,
            max_seqs=self.max_seqs,
            max_batched_tokens=cfg.max_num_batched_tokens or (2048 if device == "gpu" else 256),
        )
        self._vocabulary = range(spec.vocab_size)
        self._eos = eos_token_ids(folder, spec)
        self._grammars = GrammarCompiler(folder, spec.vocab_size, self._eos)
        self._prefill_tokens = 0
        # Only our own kernels give the same logits whatever else a step computes.
        self._most_guesses = cfg.speculative_tokens if device != "gpu" and cfg.kernels != "plain" else 0
        # Whether the last step could do nothing until a KV transfer or a lease ends.
        self.is_waiting = False

    def warm_up(self) -> None:
        """Generates a token. The engine must be idle. Raises StartupError."""
        self.add(-1, Generate(-1, [0], Sampling(max_tokens=1)))
        outputs = self.step()
        self._prefill_tokens -= 1  # no client's
        if not any(output.token is not None for output in outputs):
            cause = next((o.failure.detail for o in outputs if o.failure), "the model produced no token")
            folder = self._grammars.folder
            raise StartupError(f"{cause} in its warm-up; check the weights in {folder}, and the device")

    def load_weights(self, folder: Path) -> None:
        """Of the same shape. The engine must be idle, and the prefix cache is kept.

        Raises ConfigError or StartupError. On a CPU it then still has the earlier weights.
        """
        cache, weights = replace(self._weight_cache, model_folder=folder), Weights(folder, self._spec)
        earlier = None if self._is_on_gpu else (self._kernels, self._model, self._grammars.folder)
        del self._model
        gc.collect()  # a model's layers refer to themselves
        try:
            self._kernels = self._kernels.with_weights(weights.matrices, cache)
            self._model = Decoder(self._spec, self._kernels, weights, cache.on_progress)
            self._grammars.folder, self.expert_outputs = folder, self._kernels.expert_outputs
            self.warm_up()
        except StartupError:
            if earlier:
                self._kernels, self._model, self._grammars.folder = earlier
            raise
        del earlier
        gc.collect()

    def clear_cache(self) -> None:
        self._scheduler.clear_cache()

    @property
    def tiers(self) -> CacheTiers | None:
        """The host tier and KV transfers. None until the rank has a cache manager."""
        return self._scheduler.tiers

    @tiers.setter
    def tiers(self, tiers: CacheTiers) -> None:
        self._scheduler.tiers = tiers

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks_used=self.pool.used,
            prefill_tokens=self._prefill_tokens,
            restored_tokens=scheduler.restored_tokens,
            received_tokens=scheduler.received_tokens,
            host_blocks_used=len(self.tiers.host) if self.tiers else 0,
            cache_manager_pid=self.tiers.manager.pid if self.tiers else None,
        )

    def add(self, key: int, request: Generate) -> None:
        """Queues a request, replacing any with the same key. Raises ValueError if it can never run."""
        sampling, tokens = request.sampling, request.prompt + request.output
        if not request.prompt:
            raise ValueError("the prompt is empty")
        room_needed = 1 if sampling.max_tokens > len(request.output) else 0
        if len(tokens) + room_needed > self.max_model_len:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for an answer "
                f"within the limit of {self.max_model_len}"
            )
        named = {"the prompt": tokens, "logit_bias": list(sampling.logit_bias)}
        if sampling.thinking_limit:
            named["thinking_limit"] = [sampling.thinking_limit.closing]
        for field, ids in named.items():
            for token in (min(ids, default=0), max(ids, default=0)):
                if token not in self._vocabulary:
                    raise ValueError(
                        f"token id {token} in {field} is outside the vocabulary of {len(self._vocabulary)}"
                    )
        stop_ids = set(sampling.stop_token_ids)
        if sampling.grammar or not sampling.ignore_eos:  # only an end token can follow a complete grammar
            stop_ids |= self._eos
        self.abort(key)
        self._scheduler.add(
            Sequence(
                key,
                tokens,
                len(request.prompt),
                sampling,
                request.cache_salt,
                stop_ids=frozenset(token for token in stop_ids if token in self._vocabulary),
                # A request that resumes here got its prompt's logprobs with its first token.
                prompt_logprobs=[] if sampling.prompt_logprobs and not request.output else None,
                hand_off=request.hand_off,
                ticket=request.ticket,
            )
        )

    def abort(self, key: int) -> None:
        self._scheduler.remove(key)
        if self.tiers:
            self.tiers.end_lease(key)

    def step(self) -> list[Output]:
        """Runs one batch. A request gets no output during its prefill, and several if guesses were right."""
        chunks = self._scheduler.schedule()
        if self._most_guesses and len(chunks) < CHEAP_ROWS:
            chunks = self._scheduler.with_guesses(chunks, self._most_guesses, self.max_model_len)
        outputs = self._compute(chunks) if chunks else []
        awaiting_mask = [
            sequence for sequence in self._scheduler.running.values() if sequence.logits is not None
        ]
        self.is_waiting = not (chunks or awaiting_mask) and bool(self.tiers and self.tiers.holds_blocks)
        if awaiting_mask:
            outputs += self._sample_constrained(awaiting_mask, idle=not chunks)
        return outputs

    def _compute(self, chunks: list[Chunk]) -> list[Output]:
        if self.tiers:
            self.tiers.save_ahead()
        for sequence in (chunk.sequence for chunk in chunks):
            if (grammar := sequence.sampling.grammar) and not sequence.constraint:
                output = sequence.tokens[sequence.prompt_length :]
                sequence.constraint = Constraint(self._grammars, grammar, output)
        batch = Batch(
            [
                BatchEntry(c.start, [*c.sequence.tokens[c.start : c.stop], *c.guesses], c.sequence.blocks)
                for c in chunks
            ]
        )
        began = time.monotonic()
        hidden = self._model.forward(batch)
        if max(map(len, chunks)) >= BLOCK_SIZE:
            self._scheduler.seconds_per_block = (
                (time.monotonic() - began) * BLOCK_SIZE / sum(map(len, chunks))
            )
        finished: list[Chunk] = []  # whose sequences get a token now
        rows: list[int] = []  # of `hidden`: each one's last token, and its guesses
        outputs = []
        for chunk, row in zip(chunks, batch.first_rows, strict=True):
            sequence = chunk.sequence
            self._scheduler.complete(chunk)
            self._prefill_tokens += max(0, min(chunk.stop, sequence.prompt_length) - chunk.start)
            try:
                self._score_prompt(chunk, hidden, row)
            except NonFiniteLogits as error:
                outputs.append(self._fail(sequence, Failure("model", str(error))))
                continue
            if not sequence.pending:
                finished.append(chunk)
                rows += range(row + len(chunk) - 1, row + len(chunk) + len(chunk.guesses))
        all_logits = self._logits(hidden, rows)
        for chunk in finished:
            outputs += self._pick_tokens(chunk, all_logits)
        return outputs

    def _pick_tokens(self, chunk: Chunk, all_logits: Iterator[NDArray[np.float32]]) -> list[Output]:
        """The logits after a guess count if the token that was picked there is that guess."""
        sequence, outputs, right = chunk.sequence, list[Output](), 0
        for position, guess in enumerate((None, *chunk.guesses), chunk.stop - 1):
            logits = next(all_logits)
            if guess is not None:
                if sequence.key not in self._scheduler.running or sequence.tokens[position:] != [guess]:
                    continue
                self._scheduler.complete(Chunk(sequence, position, position + 1))
                right += 1
            if not sequence.constraint:
                outputs.append(self._sample(sequence, logits))
                continue
            sequence.logits = logits.copy()
            if chunk.guesses:  # if the mask is slow, no token is picked yet, and the later guesses go unused
                outputs += self._sample_constrained([sequence], idle=False)
        if chunk.guesses:
            sequence.guesser.learn(len(chunk.guesses), right)
        return outputs

    def _sample_constrained(self, awaiting_mask: list[Sequence], *, idle: bool) -> list[Output]:
        """Samples for the sequences whose masks are ready. The others keep their logits for a later step."""
        masks = {sequence.constraint.mask: sequence for sequence in awaiting_mask if sequence.constraint}
        if idle:
            wait(masks, _IDLE_MASK_WAIT, FIRST_COMPLETED)
        else:
            wait(masks, _MASK_WAIT, ALL_COMPLETED)
        outputs = []
        for mask, sequence in masks.items():
            if mask.done() and (logits := sequence.logits) is not None:
                sequence.logits = None
                try:
                    outputs.append(self._sample(sequence, logits, mask.result()))
                except GrammarError as error:
                    outputs.append(self._fail(sequence, Failure("grammar", str(error))))
        return outputs

    def _fail(self, sequence: Sequence, failure: Failure) -> Output:
        self._scheduler.remove(sequence.key)
        if failure.cause == "model":  # a faulty device may have written its KV, which must not spread
            self.pool.discard(sequence.hashes)
            if self.tiers:
                self.tiers.store.distrust(sequence.hashes, self.tiers.store.scope)
        return Output(sequence.key, sequence.generated, None, "error", failure=failure)

    def _logits(self, hidden: Tensor, rows: list[int]) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(rows), _LOGIT_ROWS):
            yield from self._model.logits(hidden, rows[start : start + _LOGIT_ROWS])

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, first_row: int) -> None:
        sequence = chunk.sequence
        if (scores := sequence.prompt_logprobs) is None:
            return
        # After a preemption, the chunk may cover positions that were already scored.
        positions = range(len(scores), min(chunk.stop, sequence.prompt_length - 1))
        rows = [first_row + position - chunk.start for position in positions]
        for position, logits in zip(positions, self._logits(hidden, rows), strict=True):
            scores.append(score_token(logits, sequence.tokens[position + 1], sequence.sampling.logprobs or 0))

    def _sample(
        self, sequence: Sequence, logits: NDArray[np.float32], allowed: TokenMask | None = None
    ) -> Output:
        """Picks the sequence's next token, and removes the sequence if it is finished or handed off."""
        sampling, eos = sequence.sampling, list(self._grammars.eos)
        if allowed is not None and sampling.ignore_eos and allowed.sum() > allowed[eos].sum():
            allowed[eos] = False  # ignore_eos holds for as long as the grammar allows another token
        output = Output(sequence.key, sequence.generated, None)
        if not sequence.has_sent_output:
            output.cached_tokens, output.queued_ms = sequence.cached_tokens or 0, sequence.queued_ms
            output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
            sequence.has_sent_output = True
            if self.tiers:
                self.tiers.store.keep_one_copy(sequence.hashes)
        if sequence.generated < sampling.max_tokens:
            try:
                output.token = pick_token(logits, sequence, allowed)
            except NonFiniteLogits as error:
                return self._fail(sequence, Failure("model", str(error)))
            sequence.tokens.append(output.token)
            if sampling.logprobs is not None:
                output.logprobs = score_token(logits, output.token, sampling.logprobs)
        if output.token in sequence.stop_ids:
            output.finish = "stop"
        elif sequence.generated >= sampling.max_tokens or len(sequence.tokens) >= self.max_model_len:
            output.finish = "length"
        elif sequence.hand_off and self.tiers:
            output.is_handed_off = True
            self._scheduler.lease(self.tiers, sequence)
        if output.finish or output.is_handed_off:
            self._scheduler.remove(sequence.key)
        elif sequence.constraint:
            sequence.constraint.advance(sequence.tokens[-1])
        return output


def _max_model_len(cfg: Config, spec: ModelSpec, kv_blocks: int) -> int:
    capacity = kv_blocks * BLOCK_SIZE
    length = cfg.max_model_len or min(spec.max_positions, capacity)
    if length > spec.max_positions:
        raise ConfigError(
            f"--max-model-len {length} is more than the {spec.max_positions} tokens that the model "
            "was made for; lower it"
        )
    if length > capacity:
        raise ConfigError(
            f"--max-model-len {length} is more than the {capacity} tokens that a rank's KV cache holds; "
            "lower it, or raise --kv-cache-tokens"
        )
    return length
