"""A program in a pseudo-terminal, and the screen that a user would see."""

import os
import select
import time

import pexpect
import pyte

from support.running import CLEW

ENTER, TAB, ESC, UP, DOWN = "\r", "\t", "\x1b", "\x1b[A", "\x1b[B"


def ctrl(letter):
    return chr(ord(letter) - 96)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Emulator(pyte.Screen):
    """With a scrollback, into which a lower window pushes rows only as far as the cursor needs."""

    def __init__(self, columns, lines):
        self.scrollback = []
        super().__init__(columns, lines)

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()

    def resize(self, lines, columns):
        y = self.cursor.y
        self.cursor.y = self.lines - 1
        for _ in range(y + 1 - lines):
            self.index()
        self.cursor.y = min(y, lines - 1)
        for hidden in range(lines, self.lines):
            self.buffer.pop(hidden, None)
        self.lines = lines
        super().resize(lines, columns)
        self.ensure_hbounds()

    def row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()


class Terminal:
    def __init__(self, machine, *arguments, size=(80, 24), env=None, program=CLEW):
        # Like xterm, the emulator does not wrap its rows anew.
        env = machine.env | {"TERM": "xterm-256color", "XTERM_VERSION": "XTerm(390)"} | (env or {})
        self.screen, self.raw = Emulator(*size), b""
        self._stream = pyte.ByteStream(self.screen)
        self.started = time.perf_counter()
        self.process = pexpect.spawn(program, [*map(str, arguments)], cwd=machine.work, env=env, dimensions=size[::-1])
        self.process.delaybeforesend = None
        self.process.ptyproc.delayafterclose = 0.01

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.close(force=True)

    @property
    def rows(self):
        return [self.screen.row(y) for y in range(self.screen.lines)]

    @property
    def text(self):
        """The scrollback and the screen."""
        return "\n".join([*self.screen.scrollback, *self.rows]).rstrip()

    @property
    def live(self):
        """From the top of the editor's frame."""
        return self.text.rpartition("╭─")[2]

    def frames(self):
        """The screen after each frame so far."""
        stream = pyte.ByteStream(screen := Emulator(self.screen.columns, self.screen.lines))
        for frame in self.raw.split(b"\x1b[?2026l")[:-1]:
            stream.feed(frame)
            yield screen

    def read(self, seconds=0.02):
        """Returns whether anything came. It stops only between frames."""
        came = False
        while select.select([self.process.child_fd], [], [], seconds)[0]:
            try:
                data = os.read(self.process.child_fd, 1 << 16)
            except OSError:
                break
            self.raw, came = self.raw + data, True
            self._stream.feed(data)
            if self.raw.rfind(b"\x1b[?2026l") >= self.raw.rfind(b"\x1b[?2026h"):
                break
            seconds = 5
        return came

    def until(self, ready):
        deadline = time.monotonic() + 30
        while not ready():
            assert time.monotonic() < deadline, f"it never happened:\n{self.text}"
            self.read()

    def see(self, *texts):
        self.until(lambda: all(text in self.text for text in texts))

    def see_live(self, text):
        self.until(lambda: text in self.live)

    def idle(self):
        self.until(lambda: "% of" in self.live and "Esc interrupts" not in self.text)

    def type(self, keys):
        data = keys.encode()
        while data:
            data = data[os.write(self.process.child_fd, data[:1024]) :]

    def send(self, line):
        self.type(line + ENTER)

    def answer(self, keys):
        self.see_live("chooses")
        self.type(keys)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        self.process.setwinsize(lines, columns)

    def ended(self):
        self.until(lambda: not self.process.isalive())
        while self.read(0):
            pass
        return self.process.exitstatus
