// The view of one agent: its owner, and its stored state, reminders, messages and journals.

import { buildAgentPath, getJson, splitAddress } from "./api.js";
import {
  buildHref, renderBadge, renderCard, renderEmptyState, renderJson, renderMessage, renderTable,
  renderTimestamp, renderTypeLink,
} from "./components.js";
import { createConversationCard } from "./conversation.js";
import { h, updateChildren } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";
import { isConversationType } from "./overview.js";

export function createAgentView({ root, query, signal }) {
  const address = query.get("id") ?? "";
  const [typeName, key] = splitAddress(address);
  const [conversationSlot, stateSlot, sidebar] = [h("div"), h("div"), h("div")];
  root.append(
    h("h1", {}, renderTypeLink(typeName), h("span", { class: "muted" }, " / "), h("bdi", {}, key)),
    h("div", { class: "columns" }, h("div", {}, conversationSlot, stateSlot), sidebar));

  return {
    title: address,
    async refresh(cluster) {
      const report = await getJson(buildAgentPath("agents", address));
      const agentType = cluster.types.find(({ name }) => name === typeName);
      if (!conversationSlot.firstChild && isConversationType(agentType)) {
        conversationSlot.append(createConversationCard(address, query.has("full"), signal));
      }
      updateChildren(stateSlot, renderStateCard(report));
      updateChildren(sidebar,
        renderOwnerCard(report), renderRemindersCard(report),
        renderWaitingMessagesCard(report), renderJournalsCard(report));
    },
  };
}

function renderOwnerCard({ agent: target, owner, is_active: isActive }) {
  return renderCard("Owner", h("a", { href: buildHref("messages", { target }) }, "Dead letters"),
    owner === null
      ? renderEmptyState("No silo hosts this type. Messages will wait until one does.")
      : h("p", { class: "padded" },
        h("strong", {}, owner),
        isActive ? renderBadge("in memory", "success") : renderBadge("not in memory")));
}

const renderStateCard = ({ version, state }) =>
  renderCard("State", version ? `version ${formatCount(version)}` : "",
    version ? renderJson(state) : renderEmptyState("This agent has stored no state."));

function renderRemindersCard({ reminders }) {
  const rows = reminders.map(({ name, message, due, every }) => ({
    key: name,
    cells: [name, message, renderTimestamp(due), every ? formatDuration(every) : "once"],
  }));
  return renderCard("Reminders", "",
    renderTable(["Name", "Message", "#Due", "#Every"], rows, "No reminder is set."));
}

function renderWaitingMessagesCard({ waiting: messages, waiting_count: totalCount }) {
  const rows = messages.map((message) => ({
    cells: [
      renderMessage(message), message.sender ?? message.topic ?? "a client",
      formatCount(message.attempts), renderTimestamp(message.sent_at),
    ],
  }));
  const caption = totalCount > rows.length ? `the first ${rows.length} of ${formatCount(totalCount)}` : "";
  return renderCard("Waiting messages", caption,
    renderTable(["Message", "From", "#Attempts", "#Sent"], rows, "No message is waiting."));
}

function renderJournalsCard({ journals }) {
  const rows = Object.entries(journals)
    .map(([name, entryCount]) => ({ key: name, cells: [name, formatCount(entryCount)] }));
  return rows.length > 0 && renderCard("Journals", "", renderTable(["Name", "#Entries"], rows));
}
