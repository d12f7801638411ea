"""What a terminal sends, as keys, pastes and its background. It does no I/O, so input can be split anywhere."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.keys import Keys


class Key(NamedTuple):
    name: str  # a character, `paste`, `background`, or as prompt_toolkit has it, with `m-` before it for Alt
    data: str = ""


_OPEN, _CLOSE = "\x1b[200~", "\x1b[201~"
_STRING = r"(?:\]\d|P[\d>!]|_G)[^\x07\x1b]*"  # a terminal's answer, perhaps to the program that ran before
_ODD = r"\[\[.|\[\d\$"  # keys of the Linux console and of rxvt, which break the standard's form
_TOKEN = re.compile(rf"\x1b{_STRING}(?:\x07|\x1b\\)|\x1b?\x1b(?:{_ODD}|\[[0-?]*[ -/]*[@-~]|O.)|\x1b[^\x1b]|.", re.S)
_UNFINISHED = re.compile(rf"\x1b(?!\[\d\$)(?:\[M.?.?|\[\[|\[[0-?]*[ -/]*|[OP\]_]|{_STRING}\x1b?)?\Z")
_MOUSE = re.compile(r"\x1b\[M...")  # X10's report: three bytes that are no UTF-8, and may look like it
_BACKGROUND = re.compile(r"\x1b\]11;rgba?:([0-9a-f]{2})\w*/([0-9a-f]{2})\w*/([0-9a-f]{2})", re.I)
_COMMANDS = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f]")
_NAMES = {"\r": "enter", "\x1bOM": "enter", "\t": "tab", "\x1b[13;2u": "m-enter", "\x1b[27;2;13~": "m-enter"}
_TOO_MUCH_TO_TYPE = 1000  # bytes


class Decoder:
    """While `patience` is set, input is held back: call `flush` if no more comes within that many seconds.

    Until it is told apart, input is held as one character to a byte.
    """

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = ""
        self._paste: list[str] | None = None
        self._burst: list[str] = []
        self._escaped = False

    @property
    def patience(self) -> float | None:
        if self._paste is not None:
            return 5
        return 0.03 if self._burst or self._tail == "\x1b" else 0.5 if self._tail else None

    def feed(self, data: bytes) -> list[Key]:
        text, self._tail = self._tail + data.decode("latin-1"), ""
        if self._escaped and text.startswith(_OPEN[1:3]):  # a slow link parted a paste from its first byte
            text = f"\x1b{text}"
        self._escaped = False
        if self._paste is None and self._is_burst(text):
            self._burst.append(text)
            return []
        return [*(self.flush() if self._burst else ()), *self._decode(text)]

    def flush(self) -> list[Key]:
        tail, pasted = self._tail, self._burst or self._paste
        self._tail, self._burst, self._paste = "", [], None
        if pasted:
            return [self._pasted([*pasted, tail])]
        self._escaped = tail == "\x1b"
        return [Key("escape")] * self._escaped

    def _is_burst(self, text: str) -> bool:
        """A paste without brackets: nobody types past the end of a line within one read."""
        goes_on = "\r" in text[:-1] or "\n" in text[:-1] or len(text) > _TOO_MUCH_TO_TYPE
        return bool(self._burst or goes_on) and not _COMMANDS.search(text)

    def _decode(self, text: str) -> Iterator[Key]:
        while text:
            if self._paste is None:
                typed, opened, text = text.partition(_OPEN)
                if opened:
                    self._paste = []
                elif unfinished := _UNFINISHED.search(typed):
                    typed, self._tail = typed[: unfinished.start()], unfinished[0]
                typed = self._utf8.decode(_MOUSE.sub("", typed).encode("latin-1"))
                yield from filter(None, map(_key, _TOKEN.findall(typed)))
            elif _CLOSE in text:
                last, _, text = text.partition(_CLOSE)
                yield self._pasted([*self._paste, last])
                self._paste = None
            else:
                self._paste.append(text[: -len(_CLOSE)])
                self._tail, text = text[-len(_CLOSE) :], ""

    def _pasted(self, parts: list[str]) -> Key:
        text = self._utf8.decode("".join(parts).encode("latin-1"))
        return Key("paste", text.replace("\r\n", "\n").replace("\r", "\n"))


def _key(token: str) -> Key | None:
    """None for a sequence that means nothing here."""
    if colour := _BACKGROUND.match(token):
        red, green, blue = (int(part, 16) for part in colour.groups())
        return Key("background", "light" if 0.3 * red + 0.6 * green + 0.1 * blue > 128 else "dark")
    if token in _NAMES:
        return Key(_NAMES[token], token)
    match ANSI_SEQUENCES.get(token):
        case Keys() as known:
            return Key(known.value, token)
        case (Keys.Escape, Keys() as known):
            return Key(f"m-{known.value}", token)
    if len(token) == 1:
        return Key(token, token)
    held = _key(token[1:]) if len(token) == 2 or token[1] == "\x1b" else None
    return held and Key(f"m-{held.name}", held.data)
