"""The git commands that discard what no snapshot of the working files holds."""

from itertools import takewhile

_VALUED = {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--super-prefix", "--attr-source"}
_VALUED_LETTER = {"clean": "e", "push": "o"}  # the rest of the word is its value


def subcommand(arguments: list[str]) -> list[str]:
    """git's arguments, without its own options."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        at += 2 if arguments[at] in _VALUED else 1
    return arguments[at:]


def git_loss(arguments: list[str]) -> str | None:
    name, *rest = subcommand(arguments) or [""]
    options = [each for each in takewhile("--".__ne__, rest) if each.startswith("-")]
    operands = [each for each in rest if not each.startswith("-")]
    valued = _VALUED_LETTER.get(name, "=")
    letters = "".join(each.partition(valued)[0] for each in options if not each.startswith("--"))

    def has(short: str, *long: str) -> bool:
        """git takes any prefix of a long option."""
        given = (each.partition("=")[0] for each in options if each.startswith("--"))
        return any(letter in letters for letter in short) or any(f"--{x}".startswith(g) for g in given for x in long)

    rehearsal = has("n", "dry-run") and "--no-dry-run" not in options
    if has("h", "help") or (name in ("push", "clean", "prune", "reflog") and rehearsal):
        return None
    match name, operands:
        case "reset", [commit, *_] if has("", "hard") and commit not in ("HEAD", "@"):
            return "drops commits from the branch"
        case "push", _ if has("fd", "force-with-lease", "delete", "mirror", "prune") or _forced(operands):
            return "overwrites or deletes history on the remote"
        case "branch", _ if has("D") or (has("d", "delete") and has("f", "force")):
            return "deletes a branch that may not be merged"
        case "update-ref", _ if has("d"):
            return "deletes a ref"
        case "stash", ["drop" | "clear", *_]:
            return "discards stashed work"
        case "reflog", ["expire" | "delete" | "drop", *_]:
            return "erases the record from which lost commits are recovered"
        case "prune" | "gc", _ if name == "prune" or (has("", "prune") and "--prune=never" not in options):
            return "deletes unreachable commits"
        case "filter-branch" | "filter-repo", _:
            return "rewrites the whole history"
        case "clean", _ if has("xX") or letters.count("f") > 1:
            return "deletes ignored folders or nested repositories"
        case "worktree", ["remove", *_] if has("f", "force"):
            return "deletes a work tree with its uncommitted changes"
    return None


def _forced(refspecs: list[str]) -> bool:
    return any(each.startswith(("+", ":")) and each != ":" for each in refspecs)
