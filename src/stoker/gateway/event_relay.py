"""Carries a stream of events to its client, across as many attempts as it takes."""

from codecs import BOM_UTF8
from collections.abc import AsyncGenerator
from typing import Final

from stoker.gateway import fallback, replies, translate
from stoker.gateway.bodies import encode
from stoker.gateway.calls import EVENTS, Answer, Stream
from stoker.gateway.continuation import Tokens, choices_in, is_plain_text, usage_event
from stoker.gateway.dialects import CHOICES, Dialect, Filter
from stoker.gateway.exchange import Exchange, Refused
from stoker.gateway.fleet import Replica
from stoker.gateway.metering import Counts
from stoker.gateway.relay import Cut, Relay, Relays, whole
from stoker.gateway.replay import Diverged
from stoker.gateway.resume import Resumer
from stoker.gateway.tap import Tap
from stoker.gateway.upstream import Lost, Reply
from stoker.policy.retries import CUTS

# A reply that comes all at once is over within this many reads, and is never delayed.
_UNPACED_READS: Final = 4
# A stream is taken to hang after this many times `stall_timeout`.
_HANG: Final = 3
_EVENT_STARTS: Final = (b"data:", b"event:", b"id:", b"retry:", b":")
_BLANK: Final = b" \t\r\n" + BOM_UTF8


class EventRelay(Relay):
    def __init__(self, exchange: Exchange, relays: Relays, dialect: Dialect) -> None:
        super().__init__(exchange, relays)
        self._tap = Tap(self._request, dialect, relays.settings.max_resume_bytes)
        self._resumer: Resumer | None = None
        # What last cut the stream, and the tap's count of events at that time.
        self._loss = Lost("failed")
        self._cut_at = 0
        # Cuts so far, and the tap's count of outputs at the last.
        self._cuts, self._outputs = 0, -1

    def review(self, elapsed: float) -> None:
        super().review(elapsed)
        if not self._with_reader and self._idle >= _HANG * self._relays.settings.stall_timeout:
            # One stream can hang on an engine that works. Text can be moved at no risk.
            self._idle = 0
            replica = self._request.replica
            if self._reply and replica and not replica.suspect and is_plain_text(self._request):
                self._reply.abort(Lost("stopped sending this stream"))

    async def _attempt(self, replica: Replica) -> Stream:
        tap = self._tap
        tap.choices = choices_in(self._request)
        reply = await self._send(replica)
        if reply.status >= 300:
            reply = await self._without_options(reply, replica)
        # Small servers often leave out the type, or give a wrong one.
        labelled = reply.content_type.startswith(EVENTS)
        if not labelled and await _holds_events(reply):
            reply.content_type = EVENTS
        elif not labelled:
            body, counts = replies.success(self._request, replica, await reply.rest())
            self._exchange.status = reply.status
            self._exchange.close(counts)
            return whole(Answer(reply.status, body, replica.id, reply.content_type))
        tap.begin(self._mending(replica))
        first = b""
        while not first:
            if tap.over or not (data := await reply.read()):
                raise self._failure(replica)
            first = tap.feed(data)
        return self._accept(reply, replica, self._events(first))

    async def _without_options(self, reply: Reply, replica: Replica) -> Reply:
        """Raises the refusal, unless its cause was the `stream_options` that the gateway added."""
        request, body = self._request, await reply.rest()
        named = b"stream_options" in body or b"include_usage" in body
        foreign = replica.group.entry.kind in ("urls", "command")
        added = self._tap.dialect is CHOICES and not request.stream_options
        if reply.status in (400, 422) and named and foreign and added:
            fields = translate.fields_for(request, replica.group)
            fields.pop("stream_options", None)
            reply = self._reply = await self._exchange.send(encode(fields), eager=True)
            if reply.status < 300:
                replica.pool.takes_stream_options = False
                return reply
            body = await reply.rest()
        raise Refused(replies.refusal(request, reply.status, body, replica), reply.retry_after)

    async def _events(self, chunk: bytes) -> AsyncGenerator[bytes]:
        tap, pace = self._tap, self._relays.pacer.pace
        while True:
            self._reader_is_back()
            reply, replica = self._reply, self._request.replica
            assert reply and replica
            trouble: Lost | Diverged
            try:
                while not tap.over:
                    if chunk:
                        self._with_reader = True
                        yield chunk
                        chunk = b""
                        self._reader_is_back()
                    if not (data := await reply.read()):
                        break
                    self._reads += 1
                    replica.answered += 1
                    chunk = tap.feed(data)
                    if self._reads > _UNPACED_READS and reply.connection:
                        pace(reply.connection)
                if self._ended_well():
                    break
                trouble = tap.fault if isinstance(tap.fault, Diverged) else self._failure(replica)
            except Lost as error:
                trouble = error
            if tap.finishes >= tap.choices and not self._owes_usage(trouble):
                break
            if chunk:
                self._with_reader = True
                yield chunk
                chunk = b""
                self._reader_is_back()
            try:
                await self._resume(trouble)
            except Exception as error:
                self._exchange.failed(error)
                raise
        replica.answered += 1
        yield chunk + self._finish()

    def _ended_well(self) -> bool:
        tap = self._tap
        if not tap.finishes or tap.fault is not None:
            return False
        if tap.dialect is not CHOICES or tap.finishes >= tap.choices:
            return True
        # An engine that ignores `n` finishes fewer choices than were asked for.
        sent = tap.reread()
        begun = {choice.get("index") for event in sent for choice in event.get("choices") or ()}
        return tap.ended and len(begun) == tap.finishes

    def _owes_usage(self, trouble: Lost | Diverged) -> bool:
        """Whether, with the text whole, a replay is worth it: nothing else can give the usage."""
        tap = self._tap
        if tap.counts() or not tap.wants_usage or self._tokens().prompt:
            return False
        if isinstance(trouble, Diverged) or tap.journal.events() is None:
            return False
        # Nothing replaces an engine that someone else runs.
        model = self._request.model
        return model.healthy > 1 or any(g.entry.kind != "urls" for g in model.groups.values())

    def _failure(self, replica: Replica) -> Lost:
        fault = self._tap.fault
        if fault is None:
            return Lost("ended its stream before the answer was finished")
        code = fault.get("code") if isinstance(fault, dict) else None
        # After output, even a 400 is no refusal: some versions say that of their own death.
        status = (
            code if isinstance(code, int) and 400 <= code < 600 and not self._tap.events else 500
        )
        return Refused(Answer(status, encode({"error": replies.shaped(fault, status)}), replica.id))

    async def _resume(self, trouble: Lost | Diverged) -> None:
        """Returns with a new attempt under way, or raises."""
        exchange, tap = self._exchange, self._tap
        loss = trouble if isinstance(trouble, Lost) else self._loss
        # Every attempt may bring a ping, so only output shows that the stream is getting on.
        progressed, self._outputs = tap.outputs > self._outputs, tap.outputs
        self._cuts += 1
        if self._cuts > CUTS:
            raise Cut(loss, "no retry is left")
        if (sent := tap.journal.events()) is None:
            if tap.journal.outgrown:
                raise Cut(loss, "it is longer than the setting max_resume_bytes")
            raise Cut(loss, "it holds an event that cannot be read")
        if self._resumer and tap.events > self._cut_at:
            self._resumer.progressed()
        resumer = self._resumer = self._resumer or Resumer(exchange, tap.dialect, sent)
        self._cut_at = tap.events
        while True:
            self._drop_reply()
            if isinstance(trouble, Lost):
                self._loss = trouble
                if await exchange.recover(trouble, progressed=progressed):
                    raise Cut(trouble, "no retry is left")
            elif not resumer.diverged():
                raise Cut(self._loss, "another run gave a different answer")
            replica = self._request.replica or exchange.seat() or await exchange.wait()
            try:
                body, route, filters = await resumer.plan(sent, replica.group)
                reply = self._reply = await exchange.send(body, route, eager=True)
                if reply.status >= 500:
                    body = await reply.rest()
                    raise Refused(replies.refusal(self._request, reply.status, body, replica))
                if reply.status >= 300:
                    raise Diverged
            except (Lost, Diverged) as error:
                trouble, progressed = error, False
            else:
                self._idle = 0
                tap.begin([*self._mending(replica), *filters])
                return

    def _finish(self) -> bytes:
        tap = self._tap
        closing = tap.dialect.closing
        sent = [] if tap.counts() else tap.reread()
        if sent and not tap.counts() and (tokens := self._tokens()).prompt:
            head = {key: sent[0].get(key) for key in ("id", "object", "created", "model")}
            closing = tap.add(usage_event(head, tokens.counts(self._request))) + closing
        # A continuation that the gateway has stopped is still running, and must be closed.
        if self._reply and not self._resumer:
            self._reply.let_end()
            self._reply = None
        self._exchange.succeeded(self._counts())
        self._close()
        return closing

    def _mending(self, replica: Replica) -> list[Filter]:
        mend = replica.group.entry.kind == "transformers" and self._tap.dialect is CHOICES
        return [fallback.MendEvents(self._request)] if mend else []

    def _tokens(self) -> Tokens:
        if self._resumer is None:
            return Tokens.of(self._tap.journal.events() or [])
        if self._tap.events > self._cut_at:
            self._resumer.progressed()
        return self._resumer.tokens

    def _counts(self) -> Counts:
        """For a stream that did not finish, the ids show what the engine has counted."""
        tap = self._tap
        counts = tap.counts()
        if counts and (tap.finishes or (counts.completion and not self._resumer)):
            return counts
        tokens = self._tokens()
        if tokens.prompt:
            return tokens.counts(self._request)
        return Counts(counts.prompt if counts else 0, tap.outputs)


async def _holds_events(reply: Reply) -> bool:
    """Reads enough of the body to tell, and puts that back."""
    head = b""
    while len(head) < max(map(len, _EVENT_STARTS)) and (data := await reply.read()):
        head = (head + data).lstrip(_BLANK)
    reply.parts.insert(0, head)
    return head.startswith(_EVENT_STARTS)
