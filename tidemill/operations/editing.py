"""Edit the variables and rules of the store's version as text, and keep all else byte for byte."""

import difflib
import re
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tidemill.jobfile.document import Document
from tidemill.jobfile.load import outline
from tidemill.model.errors import JobError, TidemillError
from tidemill.runtime import revisions
from tidemill.runtime.edits import SECTIONS
from tidemill.runtime.work import Files, unpack
from tidemill.state.state import State
from tidemill.state.values import Release, Revision

MAX_CHARACTERS = 100_000
SECTION = re.compile(r"""^\ufeff?["']?([\w-]+)["']?[ \t]*:""", re.MULTILINE)


class Mistake(msgspec.Struct, frozen=True):
    line: int | None
    """In the edited text, or null if it shows elsewhere in the job file."""
    text: str


def running(state: State) -> Revision:
    if not (known := revisions.history(state)):
        raise TidemillError("the store holds no version of this job yet: run a dump first")
    return known[0]


class Draft:
    """The files of one revision, with other text for its `variables` and `rules`."""

    def __init__(self, state: State, based_on: str, text: str | None = None) -> None:
        self._state, self._before = state, revisions.files(state, based_on)
        self._original = self._before[0][1].decode()
        spans = _spans(self._original)
        if "name" not in spans:
            raise TidemillError(
                "this job file's sections do not each begin a line, as when it is JSON or its "
                "lines end in a bare CR: edit it in its repository"
            )
        ours = (self._original[spans[name]] for name in SECTIONS if name in spans)
        as_it_is = "\n".join(section.rstrip() + "\n" for section in ours)
        self.text = (as_it_is if text is None else text).replace("\r\n", "\n").lstrip("\ufeff")
        if len(self.text) > MAX_CHARACTERS:
            raise TidemillError(f"an edit takes at most {MAX_CHARACTERS:,} characters")
        self._whole = self._original if text is None else self._spliced()

    def files(self) -> Files:
        """Raises if it has a mistake."""
        if found := self.mistakes():
            raise JobError("\n".join(f"line {m.line}: " * bool(m.line) + m.text for m in found))
        return self._files()

    def mistakes(self) -> list[Mistake]:
        """None of the job's code is run, so `plan` may find more."""
        seen = set()
        for match in SECTION.finditer(self.text):
            line, name = self.text.count("\n", 0, match.start()) + 1, match[1]
            if name in seen:
                return [Mistake(line, f"`{name}` is given twice")]
            if name not in SECTIONS:
                return [Mistake(line, f"only `variables` and `rules` go here: indent `{name}`")]
            seen.add(name)
        if not seen and re.search(r"^\s*[^#\s]", self.text, re.MULTILINE):
            return [Mistake(1, "begin with `variables:` or `rules:`")]
        with tempfile.TemporaryDirectory(prefix="tidemill-") as folder:
            before = Document(unpack(self._before, Path(folder))).data
            file = unpack(self._files(), Path(folder))
            try:
                after = Document(file).data
            except JobError as error:  # an open bracket shows only in what follows the edit
                return [self._placed(str(error), file, or_before=True)]
            try:
                outline(file)
            except JobError as error:
                return [self._placed(line, file) for line in str(error).splitlines()]
        # YAML has more ways to begin a section than the pattern above knows.
        others = (name for name in before.keys() | after.keys() if name not in SECTIONS)
        return [
            Mistake(None, f"this would change `{name}` too")
            for name in others
            if before.get(name) != after.get(name)
        ]

    def patch(self, since: str) -> str:
        """Return what `patch -p1` in the job's folder needs to get here from that revision."""
        name, before = revisions.files(self._state, since)[0]
        texts = (re.findall(r".*\n|.+", text) for text in (before.decode(), self._whole))
        lines = difflib.unified_diff(next(texts), next(texts), f"a/{name}", f"b/{name}")
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
            for line in lines
        )

    def _files(self) -> Files:
        return (self._before[0][0], self._whole.encode()), *self._before[1:]

    def _pieces(self) -> dict[str, tuple[int, str]]:
        """Return each section of the edit, with the number of lines before it."""
        matches = list(SECTION.finditer(self.text))
        edges = [0, *(match.start() for match in matches[1:]), len(self.text)]
        return {
            match[1]: (self.text.count("\n", 0, start), self.text[start:stop].rstrip() + "\n")
            for match, start, stop in zip(matches, edges, edges[1:], strict=False)
        }

    def _spliced(self) -> str:
        text, pieces = self._original, self._pieces()
        newline = "\r\n" if "\r\n" in text else "\n"
        for name in SECTIONS:
            new = pieces.get(name, (0, ""))[1].replace("\n", newline)
            if not (at := _spans(text).get(name)):
                text += (newline * (1 if text.endswith("\n") else 2) + new) * bool(new)
            elif text[at].lstrip("\ufeff").rstrip() != new.rstrip():
                text = text[: at.start] + new + text[at.stop :]
        return text

    def _placed(self, message: str, file: Path, or_before: bool = False) -> Mistake:
        """Turn a line of the job file into that of the edit or, `or_before`, its nearest above."""
        match = re.fullmatch(rf".*?{re.escape(file.name)}:(?:(\d+):\d+:)? (.*)", message, re.DOTALL)
        if not (match and match[1]):
            return Mistake(None, match[2] if match else message)
        whole, lines = self._whole.replace("\r\n", "\n"), dict[int, int]()
        for before, piece in self._pieces().values():
            above = whole.count("\n", 0, whole.find(piece.rstrip()))
            lines |= {above + n: before + n for n in range(1, piece.count("\n") + 1)}
        line = int(match[1])
        if or_before:
            line = max((each for each in lines if each <= line), default=line)
        if line in lines:
            return Mistake(lines[line], match[2])
        return Mistake(None, f"line {line} of {file.name}: {match[2]}")


def patch(state: State) -> str:
    """Return the edits that the job's repository lacks. Empty if there are none."""
    revision = running(state)
    return Draft(state, revision.id).patch(revision.base) if revision.base else ""


def forget(state: State) -> list[str]:
    """Let the next version replace the edits, and return their names. They run on until then."""
    revision = running(state)

    def without(release: Release) -> Release:
        plain = Revision(revision.id, revision.since)
        return replace(
            release, revisions=[plain if r == revision else r for r in release.revisions]
        )

    state.update(without)
    if revision.base:
        revisions.forget(state, revision.base)
    return list(revision.edits)


def _spans(text: str) -> dict[str, slice]:
    """Blank lines and comments at the margin belong to the section below them."""
    matches = list(SECTION.finditer(text))
    stops = [*(match.start() for match in matches[1:]), len(text)]
    spans = {}
    for match, stop in zip(matches, stops, strict=False):
        lines = text[match.start() : stop].splitlines(keepends=True)
        while not lines[-1].strip() or lines[-1].startswith("#"):
            stop -= len(lines.pop())
        spans[match[1]] = slice(match.start(), stop)
    return spans
