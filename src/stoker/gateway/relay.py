"""Carries a stream from engines to one client, across as many attempts as it takes."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Final

from stoker.gateway import fallback, replies, translate
from stoker.gateway.bodies import encode
from stoker.gateway.calls import Answer, Stream
from stoker.gateway.continuation import Tokens, choices_in, is_plain_text, usage_event
from stoker.gateway.dialects import CHOICES, Filter
from stoker.gateway.exchange import Exchange, Refused
from stoker.gateway.fleet import Replica
from stoker.gateway.metering import NOTHING, Counts
from stoker.gateway.pacing import Pacer
from stoker.gateway.replay import Diverged, Event
from stoker.gateway.resume import Resumer
from stoker.gateway.tap import Tap
from stoker.gateway.upstream import Lost, Reply
from stoker.spec.errors import EngineError, StokerError
from stoker.spec.settings import Settings

# A reply that comes all at once is over within this many reads, and is never delayed.
_UNPACED_READS: Final = 4


class ReaderTimeout(StokerError):
    status = 408
    code = "reader_timeout"


class Relays:
    """One gateway's open streams."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.open: set[Relay] = set()
        self.pacer = Pacer(settings.coalesce)

    def review(self, elapsed: float) -> None:
        for relay in list(self.open):
            relay.review(elapsed)


class Relay:
    """A context manager that gives a Stream once there is a first event, or a refusal, to give."""

    def __init__(self, exchange: Exchange, relays: Relays) -> None:
        self._exchange = exchange
        self._request = exchange.request
        self._relays = relays
        self._tap: Tap | None = None
        self._reply: Reply | None = None
        self._resumer: Resumer | None = None
        self._chunks: AsyncGenerator[bytes] | None = None
        self._accepted = self._closed = self._timed_out = False
        # The tap's count of events when this attempt began.
        self._began_at = 0
        # Reads so far, their number at the last review, and for how long that has stood.
        self._reads = self._reviewed = 0
        self._idle = 0.0
        self._with_reader = False

    async def __aenter__(self) -> Stream:
        try:
            if not self._request.streamed:
                return _whole(await self._exchange.answer())
            return await self._start()
        except BaseException:
            self._close()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._close()
        if self._chunks:
            await self._chunks.aclose()
            self._chunks = None

    def review(self, elapsed: float) -> None:
        self._idle = self._idle + elapsed if self._reads == self._reviewed else 0
        self._reviewed = self._reads
        settings = self._relays.settings
        if self._with_reader and self._idle >= settings.reader_timeout:
            self._timed_out = True
            self._close()
        elif not self._with_reader and self._idle >= 3 * settings.stall_timeout:
            # One stream can hang on an engine that works. Text can be moved at no risk.
            self._idle = 0
            replica = self._request.replica
            if self._reply and replica and not replica.suspect and is_plain_text(self._request):
                self._reply.abort(Lost("stopped sending this stream"))

    async def _start(self) -> Stream:
        exchange, request = self._exchange, self._request
        if dialect := request.route.dialect:
            self._tap = Tap(request, dialect, self._relays.settings.max_resume_bytes)
        while True:
            replica = exchange.seat() or await exchange.wait()
            try:
                return await self._first_attempt(replica)
            except Lost as loss:
                self._drop_reply()
                if answer := await exchange.recover(loss):
                    self._close()
                    return _whole(answer)

    async def _first_attempt(self, replica: Replica) -> Stream:
        request, tap = self._request, self._tap
        body = translate.body_for(request, replica.group)
        reply = self._reply = await self._exchange.send(body, eager=True)
        if reply.status >= 400:
            raise self._refusal(reply, await reply.rest(), replica)
        if tap is None:
            self._chunks = self._opaque(reply, replica)
        elif not reply.content_type.startswith(b"text/event-stream"):
            body, counts = replies.success(request, replica, await reply.rest())
            self._exchange.close(counts)
            return _whole(Answer(reply.status, body, replica.id, reply.content_type))
        else:
            tap.begin(self._mending(replica))
            first = b""
            while not first:
                if tap.ended or tap.fault is not None or not (data := await reply.read()):
                    raise self._loss(tap, replica)
                first = tap.feed(data)
            self._chunks = self._events(tap, first)
        self._accepted = True
        self._relays.open.add(self)
        return Stream(reply.status, replica.id, reply.content_type, self._chunks)

    async def _opaque(self, reply: Reply, replica: Replica) -> AsyncGenerator[bytes]:
        try:
            while data := await reply.read():
                replica.answered += 1
                self._reads += 1
                self._with_reader = True
                yield data
                self._resume_reading()
        except Lost as loss:
            raise self._cut(
                f"The engine {loss}", "the route's replies have no known form"
            ) from None
        replica.answered += 1
        self._exchange.succeeded(NOTHING)
        self._close()

    async def _events(self, tap: Tap, chunk: bytes) -> AsyncGenerator[bytes]:
        relays, loss = self._relays, None
        period, busy = relays.settings.coalesce, relays.settings.coalesce_above
        while True:
            reply, replica = self._reply, self._request.replica
            assert reply and replica
            read_at = 0.0
            try:
                while not tap.ended and tap.fault is None:
                    if chunk:
                        self._with_reader = True
                        yield chunk
                        chunk = b""
                        self._resume_reading()
                    if not (data := await reply.read()):
                        break
                    self._reads += 1
                    replica.answered += 1
                    chunk = tap.feed(data)
                    if (link := reply.connection) and period:
                        if len(relays.open) <= busy:
                            if link.polled:
                                link.resume()
                        elif not link.polled and self._reads > _UNPACED_READS:
                            before, read_at = read_at, link.loop.time()
                            if read_at - before < period:
                                relays.pacer.enrol(link)
                if self._is_complete(tap):
                    break
                trouble: Lost | Diverged = self._loss(tap, replica)
            except (Lost, Diverged) as error:
                trouble = error
            if tap.finishes >= choices_in(self._request) and not self._owes_usage(tap):
                break
            if chunk:
                yield chunk
                chunk = b""
            loss = trouble if isinstance(trouble, Lost) else loss
            await self._resume(tap, trouble, loss)
        yield chunk + self._finish(tap)

    def _resume_reading(self) -> None:
        self._with_reader = False
        if self._timed_out:
            seconds = self._relays.settings.reader_timeout
            raise ReaderTimeout(
                f"The stream was ended after it went unread for {seconds:g} s "
                "(setting reader_timeout)."
            )

    def _is_complete(self, tap: Tap) -> bool:
        """After a clean end. An engine that ignores `n` finishes fewer choices than were asked."""
        if not tap.finishes or tap.fault is not None:
            return False
        if tap.dialect is not CHOICES or tap.finishes >= choices_in(self._request):
            return True
        sent = tap.journal.events() or []
        begun = {choice.get("index") for event in sent for choice in event.get("choices") or ()}
        return tap.ended and len(begun) == tap.finishes

    def _owes_usage(self, tap: Tap) -> bool:
        """Whether the text is whole, but only a replay can tell the client its usage."""
        if tap.counts() or not tap.wants_usage or self._resumer or not self._request.model.usual:
            return False
        return not self._tokens(tap).prompt and tap.journal.events() is not None

    async def _resume(self, tap: Tap, trouble: Lost | Diverged, loss: Lost | None) -> None:
        """Returns with a new attempt under way, or raises."""
        exchange = self._exchange
        progressed = tap.events > self._began_at
        self._began_at = tap.events
        sent = tap.journal.events()
        if self._resumer and progressed:
            self._resumer.progressed()
        while True:
            self._drop_reply()
            if isinstance(trouble, Lost):
                loss = trouble
                if await exchange.recover(trouble, progressed=progressed) or sent is None:
                    why = "it has outgrown max_resume_bytes" if sent is None else "no retry is left"
                    raise self._cut(f"The engine {loss}", why)
            elif not (self._resumer and self._resumer.diverged()) or sent is None:
                raise self._cut(f"The engine {loss}", "another run gave a different answer")
            self._resumer = self._resumer or Resumer(exchange, tap.dialect, sent)
            replica = self._request.replica or exchange.seat() or await exchange.wait()
            try:
                body, route, filters = await self._resumer.plan(sent, replica.group)
                reply = self._reply = await exchange.send(body, route, eager=True)
                if reply.status >= 500:
                    raise self._refusal(reply, await reply.rest(), replica)
                if reply.status >= 300:
                    raise Diverged
            except (Lost, Diverged) as error:
                trouble, progressed = error, False
            else:
                self._idle = 0
                return tap.begin([*self._mending(replica), *filters])

    def _finish(self, tap: Tap) -> bytes:
        closing = tap.dialect.closing
        if not tap.counts() and (tokens := self._tokens(tap)).prompt:
            sent = tap.journal.events()
            if sent and choices_in(self._request) == 1:
                head = {key: sent[0].get(key) for key in ("id", "object", "created", "model")}
                closing = tap.add(usage_event(head, tokens)) + closing
        if self._reply:
            # A continuation that the gateway has stopped is still running on the engine.
            if self._resumer:
                self._reply.abort()
            self._reply.let_end()
            self._reply = None
        self._exchange.succeeded(tap.counts() or NOTHING)
        self._close()
        return closing

    def _mending(self, replica: Replica) -> list[Filter]:
        mend = replica.group.entry.kind == "transformers" and self._request.route.dialect is CHOICES
        return [fallback.MendEvents(self._request)] if mend else []

    def _refusal(self, reply: Reply, body: bytes, replica: Replica) -> Refused:
        shaped = replies.refusal(reply.status, body, replica)
        refused = Refused(shaped)
        if self._request.route.opaque:
            refused.answer = Answer(reply.status, body, replica.id, reply.content_type)
        return refused

    def _loss(self, tap: Tap, replica: Replica) -> Lost:
        if tap.fault is None:
            return Lost("ended its stream before the answer was finished")
        code: Any = tap.fault.get("code") if isinstance(tap.fault, dict) else None
        # After output, even a 400 is no refusal: some versions say that of their own death.
        status = code if isinstance(code, int) and 400 <= code < 600 and not tap.events else 500
        body = encode({"error": replies.shaped(tap.fault, status)})
        return Refused(Answer(status, body, replica.id))

    def _cut(self, cause: str, why: str) -> EngineError:
        return EngineError(f"{cause}. The stream cannot be resumed: {why}.", code="stream_cut")

    def _tokens(self, tap: Tap) -> Tokens:
        if self._resumer:
            if tap.events > self._began_at:
                self._resumer.progressed()
            return self._resumer.tokens
        tokens = Tokens()
        sent: list[Event] = tap.journal.events() or []
        for event in sent:
            tokens.absorb(event)
        return tokens

    def _counts(self) -> Counts | None:
        """For a stream that did not finish, the ids show what the engine has counted."""
        if not (tap := self._tap) or not self._accepted:
            return NOTHING if self._accepted else None
        if counts := tap.counts():
            return counts
        tokens = self._tokens(tap)
        return Counts(len(tokens.prompt), len(tokens.output) if tokens.prompt else tap.outputs)

    def _drop_reply(self) -> None:
        if self._reply:
            self._reply.abort()
            self._reply = None

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            self._relays.open.discard(self)
            self._drop_reply()
            counts = None
            try:
                counts = self._counts()
            finally:
                self._exchange.close(counts)


def _whole(answer: Answer) -> Stream:
    async def chunks() -> AsyncIterator[bytes]:
        yield answer.body

    return Stream(answer.status, answer.replica, answer.content_type, chunks())
