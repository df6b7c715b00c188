"""Delivers the built-in engine's tokens to their jobs."""

import logging
import time

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatcher import ENDINGS, Dispatcher
from fastdeploy_dp.gateway.job import Job, Lease
from fastdeploy_dp.gateway.link import Link
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import FromRank, Output, Refusal, Step, Ticket, TransferChecked

log = logging.getLogger(__name__)


class TokenDispatcher(Dispatcher):
    def _take(self, link: Link, message: FromRank) -> None:
        if isinstance(message, Step):
            if message.outputs:
                self._on_outputs(link, message.outputs)
        elif isinstance(message, TransferChecked):
            self._on_tried(link, message)
        elif isinstance(message, Refusal) and (job := link.jobs.get(message.key)):
            self._fail(job, ApiError(400, f"prompt: {message.reason}", "prompt"))

    def _on_tried(self, link: Link, trial: TransferChecked) -> None:
        link.trying.discard(trial.source_token)
        if link.trials.get(trial.source_token) != trial:
            link.trials[trial.source_token] = trial
            if not trial.worked:
                log.warning("rank %d cannot fetch KV from a prefill rank: %s", link.member.rank, trial.detail)
            self._placer.refresh()
            self.tick()

    def _on_outputs(self, link: Link, outputs: list[Output]) -> None:
        before, now, steady = link.last_tokens_at, time.monotonic(), 0
        link.last_tokens_at = now
        for output in outputs:
            job = link.jobs.get(output.key)
            if not isinstance(job, Job) or output.position != len(job.output):
                continue
            if job.is_steady and job.last_token_at == before and output.token is not None:
                # Nearly all tokens. They have waited equally long, so they are counted at once.
                steady += 1
                job.last_token_at = now
                job.output.append(output.token)
                if finish := job.owner.on_output(job, output):
                    self.end(job, ENDINGS[finish], running=output.finish is None)
            else:
                self._deliver(link, job, output, now)
        link.row.add(Column.GENERATED_TOKENS, steady)
        link.row.observe(Column.INTER_TOKEN, now - before, steady)

    def _deliver(self, link: Link, job: Job, output: Output, now: float) -> None:
        row = link.row
        if job.backlog or job.lease:  # the first output of this attempt
            row.add(Column.PREFILL, -job.backlog)
            job.backlog = 0
            self._return_lease(job)
        if job.output:
            row.observe(Column.INTER_TOKEN, now - job.last_token_at)
        else:
            row.observe(Column.FIRST_TOKEN, now - job.arrived)
            row.add(Column.PROMPT_TOKENS, len(job.prompt))
            row.add(Column.CACHED_TOKENS, output.cached_tokens)
        job.last_token_at = now
        if output.token is not None:
            job.output.append(output.token)
            row.add(Column.GENERATED_TOKENS)
        if finish := job.owner.on_output(job, output):
            self.end(job, ENDINGS[finish], running=output.finish is None)
        elif output.lease is not None and (peer := link.announcement.kv_peer):
            self._detach(link, job, abort=False)
            job.lease = Lease(link.member.rank, output.key, Ticket(peer, output.lease))
            link.lent.add(job)
            self.submit(job)
        elif not job.is_suspect:
            self._end_trial(job)
            job.is_steady = True
