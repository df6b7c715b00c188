"""Fake external engines, and fake API servers around the real dispatcher and the real `ProxyBackend`."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from fastdeploy_dp.external.attempt import EngineRequest, Failure
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.streams.events import Ending
from fastdeploy_dp.gateway.proxy.backend import ProxyBackend
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc import messages
from fastdeploy_dp.ipc.openai_wire import COMPLETIONS
from tests.simulation.processes import PROBE, FakeApiServer, FakeRank, true_token

ENGINE_ERROR = "the engine has failed it"
_BODY = b'{"error": {"message": "%s"}}' % ENGINE_ERROR.encode()
FAILURES = {
    "error": Failure(ENGINE_ERROR, False, HttpResponse(500, "application/json", _BODY)),
    "busy": Failure(ENGINE_ERROR, False, HttpResponse(429, "application/json", _BODY), is_busy=True),
    "cut": Failure(ENGINE_ERROR, False),
}
# Requests take turns. None is an answer that is not streamed.
PROTECTIONS = "continue", "continue", "replay", "none", None


@dataclass
class HttpRequest:
    key: int
    request: EngineRequest
    prompt: list[int]
    max_tokens: int
    first: int  # the position at which the engine begins


class Token(NamedTuple):
    key: int
    position: int
    token: int


class Result(NamedTuple):
    key: int
    result: Ending | Failure


class FakeEngine(FakeRank):
    """A rank together with its engine. So a failure that it sends needs no check that the engine is up."""

    def __init__(self, launcher, key, plan, release, incarnation):
        super().__init__(launcher, key, plan, release, incarnation)
        self.pairing = adapter_for(release.rank_cfg).api.pairing(release.rank_cfg)
        self.failure, self.fails_until = None, 0.0
        self._has_kv_for = set()  # request ids

    def _announcement(self):
        can_answer_alone = self.plan.role == "mixed" or self.pairing != "together"
        return replace(
            super()._announcement(),
            pairing=self.pairing,
            registration=self.address,
            probe=(COMPLETIONS, "{}") if can_answer_alone else None,
        )

    def receive(self, channel, message):
        if self.runs and isinstance(message, HttpRequest):
            self._accept(channel, message)
        elif self.runs and isinstance(message, messages.Retire):
            self.die("was retired")
        else:
            super().receive(channel, message)

    def _accept(self, channel, message):
        request = message.request
        if request.method == "GET":
            channel.reply(Result(message.key, Ending()))
            return
        if request.registrations:
            assert self.address == request.registrations[not request.is_prefill_leg]
        is_half = self.pairing == "together" and self.plan.role != "mixed"
        assert is_half == bool(request.registrations), "it cannot answer alone"
        if ticket := request.kv_fields.get("ticket"):
            assert ticket.pop() == (self.tensors, message.prompt), "the KV is of something else"
        self._begin(channel, message.key, message, message.first)

    def _step_sequences(self):
        for (channel, key), (message, position) in list(self.sequences.items()):
            if self.timeline.now < self.fails_until:
                self.world.engine_failures[message.prompt[0]].append(self)
                self._end(channel, key, FAILURES[self.failure])
            elif self._waits_for_partner(message.request):
                continue
            elif self._is_poisoned(channel, message, position):
                return
            elif message.request.is_prefill_leg:
                self._end(channel, key, self._prefill(message))
            else:
                self._decode(channel, key, message, position)

    def _waits_for_partner(self, request):
        """The two halves of a pair wait for each other for ever."""
        if not request.registrations:
            return False
        request_id, decode = request.headers["x-request-id"], self._decode_partner(request)
        if not request.is_prefill_leg:
            return request_id not in self._has_kv_for
        known = (message.request.headers.get("x-request-id") for message, _ in decode.sequences.values())
        return not (decode.runs and request_id in known)

    def _decode_partner(self, request):
        return self.world.ranks_by_address[request.registrations[1]]

    def _prefill(self, message):
        request = message.request
        if request.registrations:
            assert self._decode_partner(request).tensors == self.tensors, "the KV is of other weights"
            self._decode_partner(request)._has_kv_for.add(request.headers["x-request-id"])
            return Ending()
        return Ending(kv_fields={"ticket": [(self.tensors, message.prompt)]})  # for one use

    def _decode(self, channel, key, message, position):
        self.sequences[channel, key] = message, position + 1
        token = Token(key, position, true_token(self.tensors, message.prompt, position))
        channel.reply(token)
        if position + 1 == message.max_tokens:
            self._end(channel, key, Ending.of("length", {"completion_tokens": message.max_tokens}))
            self._has_served = True

    def _end(self, channel, key, result):
        del self.sequences[channel, key]
        channel.reply(Result(key, result))


class FakeEngineLink:
    """An `EngineLink` whose attempts go over the link's channel, and not over HTTP."""

    slots_being_saved = ()

    def __init__(self, link, backend):
        self._channel = link.channel
        self._open = {}  # by key: the order, and the tokens that have not been delivered

    def start(self, order):
        request, first = order.request, 0
        client = request.fields.get("client")
        if client and client.protection and not request.is_prefill_leg:
            assert not (order.sent.has_any and client.protection == "none"), "it cannot be resumed"
            order.sent.protect(client.protection)
            client.last_rank = self._channel.rank
            first = len(client.tokens) if client.protection == "continue" else 0
        self._open[order.key] = order, []
        prompt, max_tokens = (client.prompt, client.max_tokens) if client else (PROBE, 1)
        self._channel.send(HttpRequest(order.key, request, prompt, max_tokens, first))

    def cancel(self, key):
        if self._open.pop(key, None):
            self._channel.send(messages.Abort(key))

    def close(self):
        for key in list(self._open):
            self.cancel(key)

    def on_message(self, message):
        if isinstance(message, Token) and message.key in self._open:
            self._on_token(message, *self._open[message.key])
        elif isinstance(message, Result) and message.key in self._open:
            (order, held), result = self._open.pop(message.key), message.result
            if isinstance(result, Ending) and order.sent.protection:
                result.last_events, result.last_tokens = b"".join(held), len(held)
            elif isinstance(result, Ending):
                result.whole = HttpResponse(200, "application/json", b"".join(held))
            order.on_result(result)

    def _on_token(self, token, order, held):
        """A stream's last token is held back for its `Ending`, as the real relay does."""
        client, event = order.request.fields.get("client"), b"%d " % token.token
        if not (client and client.protection) or token.position + 1 == client.max_tokens:
            held.append(event)
        elif client.protection != "replay" or token.position >= len(client.tokens):
            order.sent.add(event)
            order.deliver(event, 1)

    def note_prefill_done(self, key):
        assert key in self._open

    def tick(self, now):
        pass


class SimulatedBackend(ProxyBackend):
    engine_link_class = FakeEngineLink


class FakeProxyServer(FakeApiServer):
    backend_class = SimulatedBackend

    def _job_for(self, client):
        client.protection = PROTECTIONS[client.prompt[0] % len(PROTECTIONS)]
        blocks = [b"%d/%d" % (client.prompt[0], block) for block in range(5)]
        return ProxyJob(
            version=client.version,
            arrived=self._now(),
            listener=client,
            binding=client.binding,
            can_start_over=bool(client.protection) and client.prompt[0] % 3 == 0,
            request=EngineRequest("POST", COMPLETIONS, {}, b"{}", {"client": client}, blocks),
            can_split=True,
            **client.job_fields,
            is_streamed=bool(client.protection),
        )
