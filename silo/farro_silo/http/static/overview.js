// The view of the whole cluster: its load, silos, agent types and subscriptions.

import { getColourClass, renderBar, renderRing, renderSparkline } from "./charts.js";
import {
  renderAgentLink, renderBadge, renderCard, renderTable, renderTile, renderTypeLink,
} from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCount, formatDuration, formatPercent, formatRate, pluralize } from "./format.js";
import { ALL_TYPES } from "./rates.js";

const MAX_HOTTEST_AGENTS = 8;
const MAX_LONGEST_TURNS = 5;
const VARIANT_BY_STATE = { serving: "success", "store lost": "danger" };

export const isConversationType = (agentType) => Boolean(agentType?.messages.includes("StartRun"));

export function createOverview({ root }) {
  return {
    title: "Cluster",
    refresh(cluster, metrics) {
      updateChildren(root,
        h("h1", { class: "visually-hidden" }, "Cluster"),
        h("div", { class: "tiles" },
          renderLoadTiles(metrics.byType.get(ALL_TYPES)), renderBacklogTiles(cluster.backlog)),
        h("div", { class: "columns" },
          h("div", {},
            renderSilosCard(cluster, metrics), renderTypesCard(cluster, metrics),
            renderSubscriptionsCard(cluster)),
          h("div", {}, renderHottestAgentsCard(cluster), renderLongestTurnsCard(cluster))));
    },
  };
}

export const renderLoadTiles = ({ turnRate, failureRate, history, p50, p99, activations } = {}) => [
  renderTile("Turns per second", formatRate(turnRate), renderSparkline(history)),
  renderTile("Latency, p99", formatDuration(p99), `p50 ${formatDuration(p50)}`),
  renderTile("Failures per second", formatRate(failureRate),
    turnRate ? `${formatPercent(failureRate / turnRate)} of turns` : "", failureRate ? "danger" : ""),
  renderTile("Activations", formatCount(activations), "agents in memory"),
];

function renderBacklogTiles({ waiting, held_events: retainedCount, dead_letters: deadLetterCount }) {
  const waitingCount = Object.values(waiting).reduce((sum, count) => sum + count, 0);
  const renderLink = (text) => h("a", { href: "#/messages" }, text);
  return [
    renderTile("Buffered messages", formatCount(waitingCount),
      renderLink(retainedCount ? `and ${pluralize(retainedCount, "retained event")}` : "See by type")),
    renderTile("Dead letters", formatCount(deadLetterCount),
      deadLetterCount ? renderLink("See and replay") : "", deadLetterCount ? "danger" : ""),
  ];
}

/** Shows each silo's share of the ring or, if `typeName` is passed, of that type's keys. */
export function renderSilosCard({ silos }, metrics, typeName) {
  const getShare = (silo) =>
    (typeName ? new Map(Object.entries(silo.types)).get(typeName) ?? 0 : silo.share);
  const rows = silos.map((silo, index) => {
    const { activations, turnRate } = metrics.bySilo.get(silo.name) ?? {};
    const label = [
      h("span", { class: `swatch ${getColourClass(index)}` }), h("strong", {}, silo.name),
      silo.name !== silo.address && h("div", { class: "subtitle" }, silo.address),
    ];
    const badges = [
      renderBadge(silo.state, VARIANT_BY_STATE[silo.state] ?? "warning"),
      !silo.figures && renderBadge("no response", "danger"),
    ];
    const loadCells = typeName ? [] : [formatCount(activations), formatRate(turnRate)];
    return {
      key: `${silo.name} ${silo.address}`,
      cells: [label, badges, formatPercent(getShare(silo)), ...loadCells],
    };
  });
  const headings = ["Silo", "State", "#Share", ...(typeName ? [] : ["#Activations", "#Turns/s"])];
  return renderCard("Silos", typeName ? "shares of this type" : "and their shares of the ring",
    h("div", { class: "flex-row" },
      renderRing(silos, getShare), renderTable(headings, rows, "No silo has joined.")));
}

function renderTypesCard({ types, silos, backlog }, metrics) {
  const waitingCounts = new Map(Object.entries(backlog.waiting));
  const rows = types.map((agentType) => {
    const { name } = agentType;
    const { activations, turnRate, failureRate, history, p50, p99 } = metrics.byType.get(name) ?? {};
    const isHosted = silos.some((silo) => Object.hasOwn(silo.types, name));
    const label = [
      renderTypeLink(name), isConversationType(agentType) && renderBadge("conversation"),
      !isHosted && renderBadge("no host", "warning"),
    ];
    return {
      key: name,
      cells: [
        label, formatCount(activations), formatRate(turnRate), renderSparkline(history),
        h("span", { class: failureRate ? "danger" : "muted" }, formatRate(failureRate)),
        formatDuration(p50), formatDuration(p99), formatCount(waitingCounts.get(name) ?? 0),
      ],
    };
  });
  const headings = ["Type", "#Activations", "#Turns/s", "Trend", "#Failed/s", "#p50", "#p99", "#Buffered"];
  return renderCard("Types", "latency over the last 10 s",
    renderTable(headings, rows, "No agent types yet. Start a silo with an app: farro silo module:app"));
}

/** Merges the list `listName` of every silo, and returns the `limit` items with the largest `sortKey`. */
function selectTopItems(silos, listName, sortKey, limit) {
  const items = silos.flatMap((silo) => silo.figures?.[listName] ?? []);
  return items.sort((a, b) => b[sortKey] - a[sortKey]).slice(0, limit);
}

function renderHottestAgentsCard({ silos }) {
  // An agent that has just moved is reported by two silos.
  const hotAgents = selectTopItems(silos, "hottest", "per_second", MAX_HOTTEST_AGENTS)
    .filter(({ agent }, index, items) => items.findIndex((item) => item.agent === agent) === index);
  const rows = hotAgents.map(({ agent, per_second: turnRate }) => ({
    key: agent,
    cells: [renderAgentLink(agent), renderBar(turnRate / hotAgents[0].per_second), formatRate(turnRate)],
  }));
  return renderCard("Hottest agents", "",
    renderTable(["Agent", "", "#Turns/s"], rows, "No turns in the last 10 s."));
}

function renderLongestTurnsCard({ silos }) {
  // An agent may have several turns in flight, so a row's key includes a count for its agent.
  const turnCounts = new Map();
  const turns = selectTopItems(silos, "longest", "seconds", MAX_LONGEST_TURNS);
  const rows = turns.map(({ agent, handler, seconds }) => {
    turnCounts.set(agent, (turnCounts.get(agent) ?? 0) + 1);
    return {
      key: `${turnCounts.get(agent)} ${agent}`,
      cells: [renderAgentLink(agent), h("code", {}, handler), formatDuration(seconds)],
    };
  });
  return renderCard("Longest-running turns", "",
    renderTable(["Agent", "Handler", "#Duration"], rows, "No turn is running."));
}

function renderSubscriptionsCard({ subscriptions, subscription_count: totalCount }) {
  const rows = subscriptions.map(({ topic_type: topicType, prefix, agent_type: typeName }) => {
    const pattern = topicType + (prefix ? "*" : "");
    return { key: `${pattern}>${typeName}`, cells: [h("code", {}, pattern), renderTypeLink(typeName)] };
  });
  const caption = totalCount > rows.length
    ? `the first ${rows.length} of ${formatCount(totalCount)}`
    : formatCount(totalCount);
  return renderCard("Subscriptions", caption,
    h("div", { class: "scroll-y" },
      renderTable(["Topic type", "Agent type"], rows, "No type subscribes to a topic.")));
}
