"""Incremental detokenization: a growing list of tokens becomes text that is never taken back."""

from collections.abc import Callable, Sequence

_CONTEXT = 8


class TextStream:
    """A text stream decodes tokens one by one, holding back half characters and half stop texts.

    The text ends before the first of the `stops` to be complete, and `stopped` is then true.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
    ) -> None:
        self._decode, self._stops, self.stopped = decode, [stop for stop in stops if stop], False
        self._read, self._unread = list(prompt[-_CONTEXT:]), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        self._unread.append(token)
        text = self._new_text()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._read, self._unread = self._unread, []
        return self._before_stops(text)

    def end(self) -> str:
        """Return the text that was held back because it might have begun a stop text."""
        return self._before_stops(self._new_text()) + self._held

    def _new_text(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]

    def _before_stops(self, new: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + new, ""
        if found := [(text.index(s) + len(s), text.index(s)) for s in self._stops if s in text]:
            self.stopped = True
            return text[: min(found)[1]]
        begun = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        cut = next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]
