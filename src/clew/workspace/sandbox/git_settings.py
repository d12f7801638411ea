"""Tells the git settings that merely describe a repository from those that can make git run something."""

import os
import re
from collections.abc import Iterator

from clew.workspace.sandbox.files import within

_HARMLESS = re.compile(
    r"""user\.(name|email|signingkey) | (advice|color)\.\w+ | init\.defaultbranch | (commit|tag)\.gpgsign
    | core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol
            |safecrlf|quotepath|whitespace|sparsecheckout|sparsecheckoutcone|untrackedcache|longpaths|abbrev)
    | remote\.(url|pushurl|fetch|tagopt|prune|promisor|partialclonefilter|pushdefault|gh-resolved)
    | branch\.(remote|pushremote|merge|rebase|description|vscode-merge-base|gh-merge-base|github-pr-[a-z-]+)
    | submodule\.(url|active|branch)
    | pull\.(rebase|ff) | push\.(default|autosetupremote) | fetch\.prune | merge\.(conflictstyle|ff) | gc\.auto
    | rebase\.(autostash|autosquash) | index\.sparse | lfs\.(repositoryformatversion|access|locksverify)
    | rerere\.(enabled|autoupdate) | diff\.(algorithm|renames|colormoved) | status\.showuntrackedfiles
    | extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)""",
    re.VERBOSE,
)
_SECTION = re.compile(r'\[([a-zA-Z0-9-]+)(?: "[^"\\]*")?\]')
_SETTING = re.compile(r"([a-zA-Z][a-zA-Z0-9-]*)(?:[ \t]*=[ \t]*(.*))?")
# A backslash continues a line unless it is escaped itself, or stands in a comment.
_LINE = re.compile(r'(?:[^\n\\"#;]|\\\r?\n|\\.|"(?:[^\n\\"]|\\\r?\n|\\.)*+"?)*+[^\n]*\n?')
_REMOTE_HELPER = re.compile(r"[\w+.-]+::")


def without_new_risks(old: bytes, new: bytes, folder: str, workspace: str) -> bytes:
    """`new`, less each line that is neither in `old` nor plainly harmless. Odd syntax is never plainly harmless."""
    known = set(_lines(old))
    remotes = {_remote(section, line) for section, line in known} - {None}  # where the user's next push goes
    kept = (
        line
        for section, line in _lines(new)
        if (section, line) in known
        or (_harmless(section, line, folder, workspace) and _remote(section, line) not in remotes)
    )
    return os.fsencode("".join(kept))


def _lines(text: bytes) -> Iterator[tuple[str, str]]:
    """Each line with its continuations, and the header that it stands under."""
    section = ""
    for line in _LINE.findall(os.fsdecode(text)):
        if line.lstrip().startswith("["):
            section = line.strip()
        yield section, line


def _remote(section: str, line: str) -> str | None:
    """The name of the remote, if the line gives its address."""
    gives = section.lower().startswith("[remote") and re.match(r"(?i)\s*(push)?url\b", line)
    return section.partition('"')[2].partition('"')[0] if gives else None


def _harmless(section: str, line: str, folder: str, workspace: str) -> bool:
    text = line.strip()
    if "\n" in text or "\0" in text or text.endswith("\\"):
        return False
    if not text or text[0] in "#;" or _SECTION.fullmatch(text):
        return True
    header, setting = _SECTION.fullmatch(section), _SETTING.fullmatch(text)
    if not header or not setting:
        return False
    key, value = f"{header[1]}.{setting[1]}".lower(), setting[2] or ""
    if key == "core.worktree":  # each submodule has one
        return not set(value) & set('"\\#;') and within(os.path.realpath(os.path.join(folder, value)), workspace)
    return bool(_HARMLESS.fullmatch(key)) and not _REMOTE_HELPER.match(value.replace('"', ""))
