// The view of stored messages that await delivery, and of dead letters.

import { getJson, postJson } from "./api.js";
import {
  buildHref, renderAgentLink, renderBadge, renderButton, renderCard, renderMessage, renderPager,
  renderTable, renderTimestamp, renderTypeLink,
} from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCount, pluralize } from "./format.js";

const PAGE_SIZE = 50;

export function createMessagesView({ root, query, refreshView }) {
  const target = query.get("target");
  const after = query.get("after") ?? 0;
  const filter = target ? { target } : {};
  const statusMessage = h("p", { role: "status" });
  const body = h("div", { class: "columns" });
  root.append(h("h1", {}, "Messages"), statusMessage, body);

  async function replayDeadLetters(selection) {
    try {
      const replayedCount = await postJson("v1/dead-letters/replay", selection);
      statusMessage.className = "notice";
      statusMessage.textContent = `Replayed ${pluralize(replayedCount, "dead letter")}.`;
    } catch (error) {
      statusMessage.className = "error";
      statusMessage.textContent = `The replay failed. ${error.message}`;
    }
    refreshView();
  }

  function confirmAndReplayAll() {
    if (confirm(`Replay every dead letter${target ? ` of ${target}` : ""}?`)) replayDeadLetters(filter);
  }

  /** `deadLetters` has one item more than PAGE_SIZE if there is a next page. */
  function renderDeadLettersCard(deadLetters, totalCount) {
    const page = deadLetters.slice(0, PAGE_SIZE);
    const rows = page.map((deadLetter) => ({
      key: deadLetter.number,
      cells: [
        renderAgentLink(deadLetter.target), renderMessage(deadLetter),
        h("div", { class: "reason" }, deadLetter.reason),
        formatCount(deadLetter.attempts), renderTimestamp(deadLetter.died_at),
        renderButton("Replay", () => replayDeadLetters({ numbers: [deadLetter.number] })),
      ],
    }));
    const caption = [
      h("span", {}, target ? ["of ", h("bdi", {}, target)] : `${formatCount(totalCount)} in total`),
      rows.length > 0 && renderButton("Replay all", confirmAndReplayAll),
    ];
    return renderCard("Dead letters", caption,
      renderTable(["Agent", "Message", "Reason", "#Attempts", "#Dead-lettered", "#"], rows,
        after ? "No more dead letters." : "No dead letters."),
      renderPager(Boolean(after) && buildHref("messages", filter),
        deadLetters.length > PAGE_SIZE && buildHref("messages", { ...filter, after: page.at(-1).number })));
  }

  return {
    title: "Messages",
    async refresh(cluster) {
      const pageQuery = new URLSearchParams({ ...filter, after, limit: PAGE_SIZE + 1 });
      const deadLetters = await getJson(`v1/dead-letters?${pageQuery}`);
      updateChildren(body,
        h("div", {}, renderDeadLettersCard(deadLetters, cluster.backlog.dead_letters)),
        h("div", {}, renderBufferedMessagesCard(cluster)));
    },
  };
}

function renderBufferedMessagesCard({ backlog, silos }) {
  const rows = Object.entries(backlog.waiting)
    .sort((a, b) => b[1] - a[1])
    .map(([typeName, messageCount]) => {
      const isHosted = silos.some((silo) => Object.hasOwn(silo.types, typeName));
      const label = [renderTypeLink(typeName), !isHosted && renderBadge("no host", "warning")];
      return { key: typeName, cells: [label, formatCount(messageCount)] };
    });
  return renderCard("Buffered messages", `and ${pluralize(backlog.held_events, "event")} with no subscriber`,
    renderTable(["Type", "#Waiting"], rows, "No message is waiting."));
}
