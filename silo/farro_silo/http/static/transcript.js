// Renders a conversation's events. Elements are only added, extended or removed, never re-rendered,
// so a text selection survives, and the cost of a token does not depend on the transcript's length.

import { getColourClass } from "./charts.js";
import { h } from "./dom.js";

const STATUS_FORMATTERS = {
  queued: () => "A run was queued.",
  end: (text) => (text ? `The run ended: ${text}` : "The run ended."),
  failure: (text) => `The run failed: ${text}`,
  reset: () => "The conversation was reset.",
};

/** The stored events of a conversation, followed by its drafts, which are the provisional events. */
export class Transcript {
  #storedContainer = h("div");
  #draftContainer = h("div");
  #drafts = [];
  #speakers = [];
  #lastAnswer = null;
  #agentType;
  element = h("div", { class: "transcript", role: "log", tabindex: 0 },
    this.#storedContainer, this.#draftContainer);

  constructor(agentType) {
    this.#agentType = agentType;
  }

  addEvent(event) {
    if (event.kind === "retraction") return this.retractDrafts();
    if (!event.number) return this.#addDraft(event);
    if (event.kind === "message") {
      const isSuperseded = (draft) =>
        draft.source === event.source &&
        (event.position ? draft.position <= event.position : draft.kind === "token");
      this.#removeDrafts(isSuperseded);
    }
    if (this.#consumeIfRedundant(event)) return;
    this.#storedContainer.append(
      Object.hasOwn(STATUS_FORMATTERS, event.kind)
        ? h("p", { class: `status ${event.kind}` }, STATUS_FORMATTERS[event.kind](event.text))
        : this.#renderMessage(event, event.kind));
  }

  retractDrafts() {
    this.#removeDrafts(() => true);
  }

  /**
   * After an answer, a team emits two messages from the same speaker: an input request with no
   * text, and a copy of the answer. Returns true for those two, which are not shown.
   */
  #consumeIfRedundant(event) {
    if (event.kind === "answer" && event.source !== this.#agentType) this.#lastAnswer = event;
    if (event.kind !== "message" || event.source !== this.#lastAnswer?.source) return false;
    if (event.text !== this.#lastAnswer.text) return !event.text;
    this.#lastAnswer = null;
    return true;
  }

  #addDraft(event) {
    const isSpeakerTokenDraft = (draft) => draft.kind === "token" && draft.source === event.source;
    const tokenDraft = this.#drafts.find(isSpeakerTokenDraft);
    if (tokenDraft && event.kind === "token") return tokenDraft.element.lastChild.append(event.text);
    this.#removeDrafts(isSpeakerTokenDraft);
    const element = this.#renderMessage(event, `provisional ${event.kind}`);
    this.#drafts.push({ ...event, element });
    this.#draftContainer.append(element);
  }

  #removeDrafts(predicate) {
    for (const draft of this.#drafts.filter(predicate)) draft.element.remove();
    this.#drafts = this.#drafts.filter((draft) => !predicate(draft));
  }

  /** A team's question names the participant who answers. A native agent's names the agent. */
  #renderMessage({ kind, source, text, name, value }, className) {
    if (kind === "event") {
      return h("p", { class: "status event" }, h("strong", {}, name), ` ${JSON.stringify(value)}`);
    }
    const isOwnSource = source === this.#agentType;
    if (kind === "answer" && isOwnSource) source = "user";
    if (!this.#speakers.includes(source)) this.#speakers.push(source);
    const heading = kind === "question" ? `Question ${isOwnSource ? "from" : "for"} ${source}` : source;
    return h("article", { class: `${className} ${getColourClass(this.#speakers.indexOf(source))}` },
      h("h3", {}, heading), h("p", { dir: "auto" }, text));
  }
}
