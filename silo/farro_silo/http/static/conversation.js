// The card that shows a conversation's live transcript, with a form to answer its open question.

import { buildAgentPath, postJson, readEventBatches, splitAddress } from "./api.js";
import { buildHref, renderBadge, renderCard, renderEmptyState } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { Transcript } from "./transcript.js";

const RECENT_EVENT_COUNT = 200;
const RETRY_DELAY_MS = 1000;
const VARIANT_BY_STATE = { running: "success", waiting: "warning", failed: "danger" };

const sleep = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));

/** The card streams the events of the conversation at `address` until `signal` aborts. */
export function createConversationCard(address, showsFullHistory, signal) {
  const callAgent = (messageName, body = {}) =>
    postJson(buildAgentPath("agents", address, `/${messageName}`), body);
  const [agentType] = splitAddress(address);
  const transcript = new Transcript(agentType);
  const answerForm = createAnswerForm(agentType, (body) => callAgent("AnswerQuestion", body));
  const [stateSlot, headerSlot] = [h("span"), h("div")];
  const errorMessage = h("p", { class: "error", role: "alert" });
  let latestRequestId = 0;
  let isWaiting = false;

  async function refreshStatus() {
    const requestId = ++latestRequestId;
    const status = await callAgent("GetRunStatus");
    if (requestId === latestRequestId) {
      updateChildren(stateSlot, renderBadge(status.state, VARIANT_BY_STATE[status.state]));
      answerForm.setQuestion(status.question);
      isWaiting = Boolean(status.question);
    }
    return status;
  }

  function appendEvents(events) {
    const log = transcript.element;
    const isScrolledToEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    for (const { event, data } of events) {
      // A newly opened stream resends the provisional events.
      if (event === "open") transcript.retractDrafts();
      else transcript.addEvent(data);
    }
    if (isScrolledToEnd) log.scrollTop = log.scrollHeight;
  }

  async function followEvents() {
    let after, lastEventId;
    while (!signal.aborted) {
      try {
        const status = await refreshStatus();
        // If the event count has decreased, the conversation was deleted and its numbering restarted.
        if (status.events < parseInt(lastEventId ?? "0")) return location.reload();
        after ??= showsFullHistory ? 0 : Math.max(status.events - RECENT_EVENT_COUNT, 0);
        const historyLink =
          h("a", { href: buildHref("agent", { id: address, full: 1 }) }, "Show earlier events");
        updateChildren(headerSlot, after
          ? renderEmptyState(historyLink)
          : !status.events && renderEmptyState("The conversation has no messages yet."));
        const path = buildAgentPath("conversations", address, "/events", { after });
        for await (const events of readEventBatches(path, lastEventId, signal)) {
          errorMessage.textContent = "";
          appendEvents(events);
          lastEventId = events.at(-1)?.id ?? lastEventId;
          if (!after && events.some(({ event }) => event !== "open")) updateChildren(headerSlot);
          // A question's timeout has no event, so any stored event may follow one.
          const mayChangeStatus = ({ data }) => data.number && (isWaiting || data.kind !== "message");
          if (events.some(mayChangeStatus)) await refreshStatus();
        }
      } catch (error) {
        errorMessage.textContent = `The transcript isn't live, and is reconnecting. ${error.message}`;
      }
      await sleep(RETRY_DELAY_MS);
    }
  }

  followEvents();
  return renderCard("Conversation", stateSlot,
    headerSlot, transcript.element, errorMessage, answerForm.element);
}

function createAnswerForm(agentType, sendAnswer) {
  const label = h("label", { for: "answer" });
  const textarea = h("textarea", { id: "answer", rows: 2, required: true, placeholder: "Ctrl+Enter sends" });
  const submitButton = h("button", { class: "primary" }, "Answer");
  const errorMessage = h("p", { class: "error", role: "alert" });
  const element = h("form", { class: "answer", hidden: true }, label, textarea, submitButton, errorMessage);
  let question = null;

  textarea.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submitButton.click();
  };
  element.onsubmit = async (event) => {
    event.preventDefault();
    const answeredQuestion = question;
    submitButton.disabled = textarea.readOnly = true;
    try {
      // The question's id prevents a late answer from being applied to the next question.
      await sendAnswer({ text: textarea.value, question: answeredQuestion.id });
      textarea.value = errorMessage.textContent = "";
      if (question?.id === answeredQuestion.id) question = null;
    } catch (error) {
      errorMessage.textContent = `The answer wasn't confirmed. ${error.message}`;
    }
    textarea.readOnly = false;
    setQuestion(question);
  };

  function setQuestion(newQuestion) {
    question = newQuestion;
    // If another user answers first, the form stays visible so that the typed text is not lost.
    element.hidden = !question && !textarea.value;
    submitButton.disabled = !question || textarea.readOnly;
    const preposition = question?.source === agentType ? "to" : "as";
    updateChildren(label,
      question ? `Answer ${preposition} ${question.source}` : "That question is no longer open.");
  }

  return { element, setQuestion };
}
