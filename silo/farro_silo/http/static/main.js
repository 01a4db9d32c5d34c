// The entry point. Opens the view that the URL's fragment names, and polls the cluster to refresh it.

import { createAgentView } from "./agent.js";
import { getJson } from "./api.js";
import { buildHref, renderEmptyState } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { createMessagesView } from "./messages.js";
import { createOverview } from "./overview.js";
import { RateTracker } from "./rates.js";
import { createTypeView } from "./type.js";

const POLL_INTERVAL_MS = 1000;
// A factory takes { root, query, refreshView, signal }, where `signal` aborts when the view closes.
// It returns { title, refresh(cluster, metrics) }.
const VIEW_FACTORIES = new Map([
  ["", createOverview],
  ["messages", createMessagesView],
  ["type", createTypeView],
  ["agent", createAgentView],
]);

const main = document.querySelector("main");
const searchForm = document.getElementById("search");
const rateTracker = new RateTracker();
let currentView, viewAbortController, lastPoll;

function openView() {
  viewAbortController?.abort();
  viewAbortController = new AbortController();
  const [, page, queryString] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const root = h("div");
  main.replaceChildren(root);
  const createView = VIEW_FACTORIES.get(page) ?? createNotFoundView;
  const query = new URLSearchParams(queryString);
  currentView = createView({ root, query, refreshView, signal: viewAbortController.signal });
  document.title = `${currentView.title} · Farro`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
  }
  refreshView();
}

function createNotFoundView({ root }) {
  root.append(renderEmptyState("The dashboard has no such page."));
  return { title: "Not found", refresh() {} };
}

async function refreshView() {
  if (!lastPoll) return;
  const view = currentView;
  let errorText = "";
  try {
    await view.refresh(lastPoll.cluster, lastPoll.metrics);
  } catch (error) {
    errorText = error.message;
  }
  if (view === currentView) updateStatus(errorText || lastPoll.errorText);
}

function updateStatus(errorText = "") {
  const indicator = document.getElementById("connection-status");
  const isLive = lastPoll && !lastPoll.errorText;
  updateChildren(document.getElementById("error-banner"), errorText || null);
  updateChildren(indicator, isLive ? "Live" : "Not live");
  indicator.className = isLive ? "success" : "danger";
  main.classList.toggle("stale", !isLive);
}

/** Schedules the next poll only when this one ends, so requests to a slow cluster don't accumulate. */
async function pollCluster() {
  if (!document.hidden) {
    try {
      const cluster = await getJson("v1/cluster");
      lastPoll = { cluster, metrics: rateTracker.updateMetrics(cluster) };
      updateChildren(document.getElementById("type-names"),
        cluster.types.map(({ name }) => h("option", { value: name })));
      await refreshView();
    } catch (error) {
      const errorText = `${error.message} Retrying.`;
      if (lastPoll) lastPoll.errorText = errorText;
      updateStatus(errorText);
    }
  }
  setTimeout(pollCluster, POLL_INTERVAL_MS);
}

searchForm.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = searchForm.elements.target.value;
  const isAgentAddress = /\/./s.test(text);
  location.hash = isAgentAddress
    ? buildHref("agent", { id: text })
    : buildHref("type", { name: text.replace("/", "").trim() });
  searchForm.reset();
});

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    searchForm.elements.target.focus();
  }
});

addEventListener("hashchange", () => {
  openView();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});

openView();
pollCluster();
