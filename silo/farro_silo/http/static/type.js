// The view of one agent type and its stored agents. Pagination is by key rather than by offset, so
// the last page costs no more than the first.

import { getJson } from "./api.js";
import { buildHref, renderCard, renderEmptyState, renderPager } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { renderLoadTiles, renderSilosCard } from "./overview.js";

const PAGE_SIZE = 60;

export function createTypeView({ root, query }) {
  const name = query.get("name") ?? "";
  const after = query.get("after") ?? "";
  const input = h("input", { "aria-label": "List keys after", placeholder: "List keys after…", value: after });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = buildHref("type", { name, after: input.value });
  };
  const body = h("div");
  root.append(h("div", { class: "title" }, h("h1", {}, name), h("form", { onsubmit }, input)), body);

  const renderKeyItem = (key) =>
    h("li", { key },
      h("a", { href: buildHref("agent", { id: `${name}/${key}` }), title: key }, h("bdi", {}, key)));

  /** `keys` has one item more than PAGE_SIZE if there is a next page. */
  function renderKeysCard(keys) {
    const page = keys.slice(0, PAGE_SIZE);
    const emptyText = after ? "No keys come after that one." : "No agent of this type has stored anything.";
    return renderCard("Stored agents", h("a", { href: buildHref("messages", { target: name }) }, "Dead letters"),
      page.length ? h("ul", { class: "keys" }, page.map(renderKeyItem)) : renderEmptyState(emptyText),
      renderPager(Boolean(after) && buildHref("type", { name }),
        keys.length > PAGE_SIZE && buildHref("type", { name, after: page.at(-1) })));
  }

  return {
    title: name,
    async refresh(cluster, metrics) {
      const pageQuery = new URLSearchParams({ after, limit: PAGE_SIZE + 1 });
      const keys = await getJson(`v1/agents/${encodeURIComponent(name)}?${pageQuery}`);
      const record = cluster.types.find((agentType) => agentType.name === name);
      const summary = record
        ? `${record.description} Handles ${record.catch_all ? "any message" : record.messages.join(", ")}.`
        : "No silo has registered this type.";
      updateChildren(body,
        h("p", { class: "muted" }, summary),
        h("div", { class: "tiles" }, renderLoadTiles(metrics.byType.get(name))),
        h("div", { class: "columns" },
          h("div", {}, renderKeysCard(keys)), h("div", {}, renderSilosCard(cluster, metrics, name))));
    },
  };
}
