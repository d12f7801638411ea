// Undo, redo and moves in the tree. Each first shows what it would do.

import { offer } from "./composer.js";
import { closeDialog, dialog, diff, fill, h, toast } from "./dom.js";

const LISTED = 500;

function fileList(files, notes) {
  const line = (file) =>
    h("li", h(`span.action.${file.action}`, file.action), h("code", file.path), file.merged && h("small", "merged with later edits"),
      file.added && h("span.added", `+${file.added}`), file.removed && h("span.removed", `−${file.removed}`));
  const group = (title, found) => found.length && [
    h("h3", title),
    h("ul.files", found.toSorted((a, b) => (b.action === "conflict") - (a.action === "conflict")).slice(0, LISTED).map(line)),
    found.length > LISTED && h("p.note", `and ${found.length - LISTED} more`),
  ];
  return [
    !files.length && h("p.note", "No files change."),
    group("Changed by file tools", files.filter((file) => !file.by_command)),
    group("Changed while a command ran, so a save of yours may be here", files.filter((file) => file.by_command)),
    notes.map((note) => h("p.note", note)),
  ];
}

export async function showChanges(session) {
  const { files, patch, notes } = await session.call("diff", { all: true });
  dialog("Changes in this session", fileList(files, notes), patch && diff(patch), h("div.row.end", h("button", { onclick: closeDialog }, "Close")));
}

/** `read` gives the command's arguments from the controls, and from whether the files are to follow. */
async function preview(session, { title, verb, command, controls, read }) {
  const withFiles = h("input", { type: "checkbox", checked: true });
  const outcome = h("div");
  const confirm = h("button.primary", verb);
  let latest;

  async function plan() {
    const given = (latest = read(withFiles.checked));
    confirm.disabled = true;
    const planned = await session.call(command, { ...given, dry_run: true }).catch((error) => error);
    if (given !== latest) return;
    if (planned instanceof Error) return fill(outcome, h("p.note.failed", planned.message));
    const force = planned.files.some((file) => file.action === "conflict");
    const warning = force && h("p.note.failed", "Later edits are in the way. Going on replaces them, and a redo brings them back.");
    fill(outcome, planned.prompt && command !== "redo" && h("blockquote", planned.prompt.slice(0, 500)), fileList(planned.files, planned.notes), warning);
    Object.assign(confirm, { disabled: false, textContent: force ? `${verb} and replace my edits` : verb });
    confirm.onclick = async () => {
      confirm.disabled = true;
      const done = await session.call(command, { ...given, force }).finally(closeDialog);
      toast("Done.");
      offer(command === "redo" ? "" : done.prompt);
    };
  }

  const choices = h("div.row", { oninput: plan }, controls, h("label", withFiles, "Restore the files too"));
  await plan();
  dialog(title, choices, outcome, h("div.row.end", h("button", { onclick: closeDialog, autofocus: true }, "Cancel"), confirm));
}

export function undo(session) {
  const count = h("input", { type: "number", min: 1, value: 1 });
  const read = (files) => ({ count: Number(count.value) || 1, keep_files: !files });
  return preview(session, { title: "Undo", verb: "Undo", command: "undo", controls: h("label", "Turns", count), read });
}

export const redo = (session) =>
  preview(session, { title: "Redo", verb: "Redo", command: "redo", read: (files) => ({ keep_files: !files }) });

/** A prompt of another branch leads to the end of its turn, and one of this branch to just before it. */
export function goTo(session, prompt) {
  const after = h("input", { type: "checkbox", checked: !prompt.current && Boolean(prompt.end) });
  const controls = prompt.end && h("label", after, "Include its turn");
  const read = (files) => ({ entry: after.checked ? prompt.end : prompt.id, files });
  return preview(session, { title: "Go to this prompt", verb: "Go there", command: "goto", controls, read });
}
