"""Undo, redo, goto and diff: from a route through the journal to what its logs mean for the files."""

import os
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from clew.features.undo import routes
from clew.features.undo.reports import Reporter
from clew.features.undo.results import Diff, FileChange, Moved, Redone, Undone, first_few
from clew.features.undo.routes import Leg, Route
from clew.features.undo.transaction import UNCHANGED, commit, failing, repair
from clew.features.undo.vault import VERSION, Mark, Vault
from clew.schema.failures import ClewError
from clew.schema.text import counted, well_formed
from clew.workspace.snapshots.discards import Discards
from clew.workspace.snapshots.items import Change, backwards, by_path, gap_of
from clew.workspace.snapshots.log import HeadMoved, LeftOut, Log
from clew.workspace.snapshots.plan import Plan
from clew.workspace.snapshots.store import Unsaved

if TYPE_CHECKING:
    from clew.features.undo import DiffArguments, GotoArguments, RedoArguments, UndoArguments

_DISCARDS = "undone"


class Replay(Struct):
    """What the logs along a route hold, in the order and direction of travel."""

    changes: list[Change] = []
    left_out: list[LeftOut] = []
    heads: list[HeadMoved] = []
    notes: list[str] = []


class Rewinder:
    def __init__(self, vault: Vault) -> None:
        self._vault, self._api, self._journal, self._store = vault, vault.api, vault.journal, vault.store
        self._reporter = Reporter(vault.store, vault.root)

    async def undo(self, arguments: "UndoArguments") -> Undone:
        async with self._api.session.exclusive():
            route = routes.back(self._journal, arguments.count)
            return Undone(route.turns, **await self._move("undo", route, not arguments.keep_files, arguments))

    async def redo(self, arguments: "RedoArguments") -> Redone:
        async with self._api.session.exclusive():
            route = routes.forward(self._journal)
            return Redone(route.turns, **await self._move("redo", route, not arguments.keep_files, arguments))

    async def goto(self, arguments: "GotoArguments") -> Moved:
        async with self._api.session.exclusive():
            route = routes.to(self._journal, arguments.entry)
            return Moved(**await self._move("goto", route, arguments.files, arguments))

    async def diff(self, arguments: "DiffArguments") -> Diff:
        prompts = routes.last_prompts(self._journal, None if arguments.all else arguments.count)
        legs = routes.to(self._journal, prompts[-1].id).legs if prompts else []

        def compare() -> Diff:
            replay = self._replay([replace(leg, backwards=False) for leg in reversed(legs)])
            chains = by_path(change for change in replay.changes if change.saved).values()
            patches = () if arguments.stat else (self._reporter.patch(change) for chain in chains for change in chain)
            unsaved = [change for change in replay.changes if not change.saved]
            groups = [LeftOut(gap_of(c.before) or gap_of(c.after), [c.path], 1) for c in unsaved]
            notes = [*replay.notes, *self._reporter.notes("Changed, and not saved", groups)]
            return Diff(list(self._reporter.files(chains)), "".join(patches), notes)

        with failing("", code="not_found"):
            return await self._vault.run(compare)

    async def _move(
        self, kind: str, route: Route, with_files: bool, arguments: "UndoArguments | RedoArguments | GotoArguments"
    ) -> dict[str, Any]:
        mark = Mark(VERSION, move=kind, origin=self._journal.leaf, turns=route.turns)
        legs = [leg for leg in route.legs if with_files and (leg.mark.log or leg.mark.problem)]
        files: list[FileChange] = []
        notes: list[str] = []
        if legs:
            plan, replay, files = await self._plan(legs, arguments.force, arguments.dry_run)
            jobs = [
                job for leg in legs if leg.backwards for job in self._vault.jobs.get(leg.mark.log, ()) if job.running
            ]
            if jobs and not arguments.dry_run:
                for job in jobs:
                    await job.stop()
                plan, replay, files = await self._plan(legs, arguments.force, False)
            discards = Discards(plan, self._vault.root, self._api.home / _DISCARDS, with_commands=kind != "redo")
            notes = self._notes(plan, replay, discards)
            if jobs:
                verb = "Would stop" if arguments.dry_run else "Stopped"
                notes.append(f"{verb} {counted(len(jobs), 'background job')}. What one wrote after its turn stays.")
        if (
            kind == "undo"
            and with_files
            and len(legs) < route.turns
            and (count := routes.unsaved(self._journal, route))
        ):
            notes.append(f"No files were saved for {counted(count, 'turn')}, as with Pi's. What changed there stays.")
        if not arguments.dry_run:
            if legs and (plan.steps or replay.heads):
                if discards.files:
                    with failing(UNCHANGED):
                        await self._vault.run(lambda: discards.keep(self._store))
                await commit(self._vault, plan, replay.heads, route.target, mark)
            else:
                self._journal.move(route.target, mark)
                self._journal.sync()
        return {"files": files, "prompt": route.prompt, "notes": notes, "dry_run": arguments.dry_run}

    async def _plan(self, legs: list[Leg], force: bool, dry_run: bool) -> tuple[Plan, Replay, list[FileChange]]:
        def work() -> tuple[Plan, Replay, list[FileChange]]:
            if not dry_run:
                repair(self._vault)
            replay = self._replay(legs)
            plan = Plan(self._store, replay.changes, force=force)
            steps = [step for _, step in sorted((plan.steps | plan.conflicts).items()) if step.before != step.after]
            files = [
                replace(
                    file,
                    action="conflict" if step.path in plan.conflicts else file.action,
                    merged=step.path in plan.merged,
                )
                for step, file in zip(steps, self._reporter.files([step] for step in steps), strict=True)
            ]
            return plan, replay, files

        with failing(UNCHANGED):
            plan, replay, files = await self._vault.run(work)
        if (clashes := [file.path for file in files if file.action == "conflict"]) and not dry_run:
            cause = f"Later edits are in the way in {first_few(clashes[:10], len(clashes))}. Nothing was changed."
            remedy = "--force replaces them, and redo then brings them back. --keep-files leaves all files as they are."
            raise ClewError(" ".join([cause, *replay.notes]), remedy, code="conflict")
        return plan, replay, files

    def _replay(self, legs: list[Leg]) -> Replay:
        replay = Replay()
        for leg in legs:
            if leg.mark.problem:
                replay.notes.append(f"Some of a turn's changes could not be recorded: {leg.mark.problem}.")
            try:
                log = self._vault.read(leg.mark.log) if leg.mark.log else None
            except Unsaved:
                if leg.mark.files != 0:
                    raise
                continue
            if log:
                self._take(log, leg, replay)
        replay.notes = list(dict.fromkeys(replay.notes))
        return replay

    def _take(self, log: Log, leg: Leg, replay: Replay) -> None:
        changes, root, there = log.changes, self._vault.root, self._reporter.name(log.root)
        if log.unfinished:
            replay.notes.append("A turn is still running, so not all of its changes are known.")
        # A fork has no business in its parent's folder, and a folder that is gone has probably become this one.
        if log.root != root and (leg.inherited or not os.path.isdir(log.root)):
            old, new = os.path.join(log.root, b""), os.path.join(root, b"")
            if outside := [c.path for c in changes if not c.path.startswith(old)]:
                replay.left_out.append(LeftOut("outside that folder", outside, len(set(outside))))
            changes = [replace(c, path=new + c.path[len(old) :]) for c in changes if c.path.startswith(old)]
            replay.notes.append(f"Changes that were made in {there} are applied to this folder.")
        elif log.root != root:
            replay.notes.append(f"Some turns ran in {there}, so their files are there.")
        heads = [remark for remark in log.remarks if isinstance(remark, HeadMoved)]
        replay.heads += [HeadMoved(move.after, move.before) for move in reversed(heads)] if leg.backwards else heads
        replay.changes += backwards(changes) if leg.backwards else changes
        replay.left_out += [remark for remark in log.remarks if isinstance(remark, LeftOut)]

    def _notes(self, plan: Plan, replay: Replay, discards: Discards) -> list[str]:
        kept = f"What this removes or replaces ({counted(len(discards.files), 'file')}) is copied to {discards.folder}."
        left = [LeftOut(why, [path], 1) for path, why in plan.left.items()]
        return [
            *replay.notes,
            *self._reporter.notes("Changed, and not restored", left),
            *self._reporter.notes("Left out", _without(replay.left_out, plan.left)),
            *[well_formed(kept)] * bool(discards.files),
            *self._reporter.head_note(replay.heads),
        ]


def _without(groups: list[LeftOut], named: Container[bytes]) -> Iterator[LeftOut]:
    for group in groups:
        if paths := [path for path in group.paths if path.rstrip(b"/") not in named]:
            yield LeftOut(group.why, paths, group.count - len(group.paths) + len(paths))
