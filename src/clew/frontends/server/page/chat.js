// The conversation: saved messages, the reply in progress, and notes between them.

import { $, diff, fill, h, picture } from "./dom.js";
import { markdown } from "./markdown.js";

const blocksOf = (content) => (typeof content === "string" ? [{ type: "text", text: content }] : content);
const textOf = (content) => blocksOf(content).flatMap((block) => block.text ?? []).join("\n");
const pictures = (content) => blocksOf(content).filter((block) => block.type === "image").map(picture);
const folded = (title, ...body) => h("details.fold", h("summary", title), h("div.prose", body));

// A message can come twice: among the saved ones, and as an event.
const keyOf = (message) =>
  JSON.stringify([message.role, message.timestamp, message.toolCallId, message.content ?? ""], (name, value) =>
    typeof value === "string" ? value.slice(0, 80) : value);

export class Chat {
  #shown = new Map(); // elements by key, in order
  #calls = new Map(); // the latest card for each call's id
  #draft = null;
  #compacting = h("div.note", "Compacting the history.");
  #earlier = h("div.note", "Earlier messages are not shown. /export saves them all.");

  constructor() {
    fill($("chat"));
  }

  /** Keeps what is unchanged, so that the scroll position and unfolded parts stay. */
  show(messages, earlier) {
    const keys = [...new Set(messages.map(keyOf))];
    const stale = [...this.#shown.keys()].findIndex((key, at) => key !== keys[at]);
    for (const [key, element] of stale < 0 ? [] : [...this.#shown].slice(stale)) {
      while (element.nextElementSibling?.matches(".note, .command")) element.nextElementSibling.remove();
      element.remove();
      this.#shown.delete(key);
    }
    messages.forEach((message) => this.#add(message));
    earlier ? $("chat").prepend(this.#earlier) : this.#earlier.remove();
  }

  note(text, kind = "note") {
    this.#append(h(`div.${kind}`, text));
  }

  command(line, output) {
    this.#append(h("pre.output.command", h("small", line), output));
  }

  dropDraft() {
    this.#draft?.element.remove();
    this.#draft = null;
  }

  apply(event) {
    switch (event.type) {
      case "message_update":
        return this.#grow(event.assistantMessageEvent);
      case "message_end":
        if (event.message.role === "assistant") this.dropDraft();
        return this.#add(event.message);
      case "tool_execution_update":
        return this.#result(event.toolCallId, event.partialResult, "running");
      case "tool_execution_end":
        return this.#result(event.toolCallId, event.result, event.isError ? "failed" : "done");
      case "auto_retry_start":
        return this.note(`Retrying in ${(event.delayMs / 1000).toFixed(1)} s (${event.attempt} of ${event.maxAttempts}).`);
      case "compaction_start":
        return this.#append(this.#compacting);
      case "compaction_end":
        this.#compacting.remove();
        if (event.aborted) return this.note("The compaction was interrupted, and the history is as it was.");
        // One that was asked for answers for itself.
        return event.reason !== "manual" && event.errorMessage && this.note(event.errorMessage, "note.failed");
      case "notice":
        return this.note(event.text);
    }
  }

  #append(element) {
    $("chat").insertBefore(element, this.#draft?.element ?? null);
  }

  #add(message) {
    const key = keyOf(message);
    if (this.#shown.has(key)) return;
    const element = this.#draw(message) ?? h("div", { hidden: true });
    this.#shown.set(key, element);
    this.#append(element);
  }

  #draw(message) {
    switch (message.role) {
      case "user":
        return h("div.user", textOf(message.content), pictures(message.content));
      case "assistant": {
        const problem = message.stopReason === "length" ? "The reply was cut off at the output limit." : message.errorMessage;
        const ending = message.stopReason === "aborted" ? h("div.note", "Interrupted.") : problem && h("div.note.failed", problem);
        return h("div.assistant", message.content.map((block) => this.#block(block)), ending);
      }
      case "toolResult":
        return this.#result(message.toolCallId, message, message.isError ? "failed" : "done");
      case "bashExecution":
        return h("pre.output", `$ ${message.command}\n${message.output}`);
      case "compactionSummary":
        return folded(`Compacted the history from ${message.tokensBefore.toLocaleString("en")} tokens`, markdown(message.summary));
      case "branchSummary":
        return folded("Summary of another branch", markdown(message.summary));
      case "custom":
        return message.display ? folded(message.customType, markdown(textOf(message.content))) : undefined;
    }
  }

  #block(block) {
    if (block.type === "text") return h("div.prose", markdown(block.text));
    if (block.type === "thinking") return block.thinking.trim() && folded("Thinking", markdown(block.thinking));
    const telling = ["name", "action", "command", "pattern", "query", "symbol", "path", "url", "topic", "prompt"];
    const subject = telling.map((key) => block.arguments[key]).filter((each) => typeof each === "string").join(" ");
    const given = Object.entries(block.arguments).map(([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
    const saysAll = given.length === 1 && /^.{1,40}$/.test(subject);
    const summary = h("summary", h("b", block.name), h("span", subject.slice(0, 300)));
    const card = h("details.call", summary, !saysAll && h("pre.given", given.join("\n")), h("div"));
    this.#calls.set(block.id, card);
    return card;
  }

  #result(id, { content, details }, state) {
    const card = this.#calls.get(id);
    if (!card) return;
    const patch = [details?.patch, details?.diff].find((each) => typeof each === "string"); // the first is Pi's
    card.className = `call ${state}${patch ? " patched" : ""}`;
    card.open ||= Boolean(patch) || state === "failed";
    if (state === "done") card.querySelector("summary span").textContent ||= textOf(content).slice(0, 300).split("\n")[0];
    fill(card.lastChild, patch ? diff(patch) : h("pre", textOf(content)), pictures(content));
  }

  #grow({ type, contentIndex, delta, toolName }) {
    if (!this.#draft) {
      this.#draft = { element: h("div.assistant.draft"), blocks: [], due: false, cost: 0 };
      $("chat").append(this.#draft.element);
    }
    const draft = this.#draft;
    const block = (draft.blocks[contentIndex] ??= { kind: type.split("_")[0], text: toolName ?? "" });
    if (delta && block.kind !== "toolcall") block.text += delta;
    if (draft.due) return;
    draft.due = true;
    // The whole reply is drawn anew, so the longer that takes, the less often it is done.
    setTimeout(() => {
      const started = performance.now();
      fill(draft.element, draft.blocks.map(({ kind, text }) =>
        kind === "toolcall" ? h("div.note", `Preparing ${text}…`) : h(`div.prose.${kind}`, markdown(text))));
      Object.assign(draft, { due: false, cost: performance.now() - started });
    }, 30 + 10 * draft.cost);
  }
}
