"""One completion under way, in the shapes that OpenAI's API gives it."""

import abc
import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import ClassVar

from kimijax.config.base import Raw
from kimijax.data import Tokenizer
from kimijax.data.chat import Message, Parser
from kimijax.decode import Completion, Request
from kimijax.decode.text import TextStream
from kimijax.rollouts.policies.tokens import Batcher
from kimijax.serve.protocol import RefusalError


class Choice(abc.ABC):
    """
    Attributes:
        names: what the API calls its id, the whole response, and a chunk of it.
        finish: as the API's `finish_reason`.
    """

    names: ClassVar[tuple[str, str, str]]

    def __init__(
        self, request: Request, tokenizer: Tokenizer, stream: TextStream, *, scored: bool
    ) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._stream, self._scored = stream, scored
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish: str | None = None
        self.cached = 0

    async def run(self, batcher: Batcher, show: Callable[[Raw], Awaitable[None]]) -> None:
        """`show` gets each piece. However this ends, the engine has let go of the request."""
        shown = 0
        async with contextlib.aclosing(self._sampled(batcher)) as sampled:
            async for token, logprob, finish in sampled:
                self.tokens.append(token)
                self.logprobs.append(logprob)
                for piece in self._read(token, finish):
                    await show(piece | self._scores(shown) | {"finish_reason": None})
                    shown = len(self.tokens)
                if self._stream.stopped or finish:
                    self.finish = self._reason("stop" if self._stream.stopped else str(finish))
                    break
        await show(self._nothing() | self._scores(shown) | {"finish_reason": self.finish})

    def whole(self) -> Raw:
        return self._everything() | self._scores(0) | {"finish_reason": self.finish}

    async def _sampled(
        self, batcher: Batcher
    ) -> AsyncGenerator[tuple[int, float, str | None], None]:
        """The engine does not wait for a slow client, so its tokens queue here."""
        news: asyncio.Queue[tuple[int, float, str | None] | None] = asyncio.Queue()

        def moved(completion: Completion) -> None:
            self.cached = completion.cached
            if not completion.error:
                news.put_nowait((completion.tokens[-1], completion.logprobs[-1], completion.finish))

        work = asyncio.create_task(batcher.complete(self.request, moved))
        work.add_done_callback(lambda _: news.put_nowait(None))
        try:
            while new := await news.get():
                yield new
            raise RefusalError(500, str(work.result().error))
        finally:
            work.cancel()
            await asyncio.wait([work])

    def _scores(self, start: int) -> Raw:
        if not self._scored:
            return {"logprobs": None}
        texts = [self._tokenizer.decode([token]) for token in self.tokens[start:]]
        return {"logprobs": self._scored_as(texts, self.logprobs[start:])}

    def _reason(self, finish: str) -> str:
        return finish

    @abc.abstractmethod
    def _read(self, token: int, finish: str | None) -> list[Raw]: ...

    @abc.abstractmethod
    def _nothing(self) -> Raw: ...

    @abc.abstractmethod
    def _everything(self) -> Raw: ...

    @abc.abstractmethod
    def _scored_as(self, texts: list[str], logprobs: list[float]) -> Raw: ...


class TextChoice(Choice):
    names = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, request: Request, tokenizer: Tokenizer, stops: Sequence[str], *, scored: bool
    ) -> None:
        stream = TextStream(tokenizer.decode, request.prompt, stops)
        super().__init__(request, tokenizer, stream, scored=scored)
        self._text = ""

    def _read(self, token: int, finish: str | None) -> list[Raw]:
        text = "" if finish == "stop" else self._stream.add(token)
        text += self._stream.end() if finish else ""
        self._text += text
        return [{"text": text}] if text else []

    def _nothing(self) -> Raw:
        return {"text": ""}

    def _everything(self) -> Raw:
        return {"text": self._text}

    def _scored_as(self, texts: list[str], logprobs: list[float]) -> Raw:
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": None}


class ChatChoice(Choice):
    """Stop texts are looked for in the content, and not in reasoning or tool calls."""

    names = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        parser: Parser,
        stops: Sequence[str],
        *,
        scored: bool,
    ) -> None:
        characters = TextStream(lambda codes: "".join(map(chr, codes)), stops=stops)
        super().__init__(request, tokenizer, characters, scored=scored)
        self._parser, self._content = parser, ""

    @property
    def message(self) -> Message:
        return self._parser.message | {"content": self._content}

    def _read(self, token: int, finish: str | None) -> list[Raw]:
        deltas: list[Raw] = [{"role": "assistant", "content": ""}] * (len(self.tokens) == 1)
        text = ""
        for delta in self._parser.feed([token], last=bool(finish)):
            if "content" in delta:
                text += "".join(self._stream.add(ord(letter)) for letter in delta["content"])
            else:
                deltas.append(delta)
        text += self._stream.end() if finish else ""
        self._content += text
        return [{"delta": delta} for delta in deltas + [{"content": text}] * bool(text)]

    def _reason(self, finish: str) -> str:
        return "tool_calls" if finish == "stop" and "tool_calls" in self.message else finish

    def _nothing(self) -> Raw:
        return {"delta": {}}

    def _everything(self) -> Raw:
        only_calls = "tool_calls" in self.message and not self._content
        return {"message": self.message | ({"content": None} if only_calls else {})}

    def _scored_as(self, texts: list[str], logprobs: list[float]) -> Raw:
        pairs = zip(texts, logprobs, strict=True)
        rest: Raw = {"bytes": None, "top_logprobs": []}
        return {"content": [{"token": text, "logprob": value, **rest} for text, value in pairs]}
