// The UI components that the views share.

import { splitAddress } from "./api.js";
import { h } from "./dom.js";
import { formatRelativeTime } from "./format.js";

// A state may be megabytes long, and laying out that much text would block the page.
const MAX_JSON_CHARACTERS = 100_000;

export const buildHref = (page, query = {}) => `#/${page}?${new URLSearchParams(query)}`;
export const renderTypeLink = (name) => h("a", { href: buildHref("type", { name }) }, name);

export function renderAgentLink(address) {
  const [typeName, key] = splitAddress(address);
  return h("a", { href: buildHref("agent", { id: address }), class: "agent", title: address },
    h("span", { class: "muted" }, `${typeName}/`), h("bdi", {}, key));
}

export const renderCard = (title, caption, ...body) =>
  h("section", { class: "card", "aria-label": title, key: title },
    h("div", { class: "card-header" }, h("h2", {}, title), h("div", { class: "caption" }, caption)), body);

/** `variant`, here and in a badge, is the class "success", "warning" or "danger", or is empty. */
export const renderTile = (label, value, footer, variant = "") =>
  h("div", { class: `tile ${variant}`, role: "group", "aria-label": label },
    h("div", { class: "label" }, label), h("div", { class: "value" }, value),
    h("div", { class: "footer" }, footer));

export const renderBadge = (text, variant = "") => h("span", { class: `badge ${variant}` }, text);
export const renderEmptyState = (text) => h("p", { class: "empty" }, text);
export const renderButton = (text, onclick) => h("button", { type: "button", onclick }, text);

/** A heading that starts with "#" marks a numeric column. Each of `rows` is { key, cells }. */
export function renderTable(headings, rows, emptyText) {
  if (!rows.length) return renderEmptyState(emptyText);
  const getColumnClass = (index) => headings[index].startsWith("#") && "number";
  const headerCells = headings.map((text, index) =>
    h("th", { scope: "col", class: getColumnClass(index) }, text.replace("#", "")));
  const bodyRows = rows.map(({ key, cells }) =>
    h("tr", { key }, cells.map((cell, index) => h("td", { class: getColumnClass(index) }, cell))));
  return h("div", { class: "scroll-x" },
    h("table", {}, h("thead", {}, h("tr", {}, headerCells)), h("tbody", {}, bodyRows)));
}

export const renderTimestamp = (epochSeconds) =>
  h("time", { title: new Date(1000 * epochSeconds).toLocaleString() }, formatRelativeTime(epochSeconds));

export function renderJson(value) {
  const text = JSON.stringify(value, null, 2);
  return [
    h("pre", { tabindex: 0 }, text.slice(0, MAX_JSON_CHARACTERS)),
    text.length > MAX_JSON_CHARACTERS &&
      renderEmptyState("This value is truncated. `farro inspect` prints all of it."),
  ];
}

export const renderMessage = ({ message, data }) =>
  h("details", {}, h("summary", {}, message),
    data === null ? renderEmptyState("The body is empty, or too large to list.") : renderJson(data));

/** Pagination is forward-only, so the browser's Back button takes the role of a "previous" link. */
export const renderPager = (firstPageHref, nextPageHref) =>
  (firstPageHref || nextPageHref) && h("div", { class: "pager" },
    firstPageHref && h("a", { href: firstPageHref, key: "first" }, "First page"),
    nextPageHref && h("a", { href: nextPageHref, key: "next" }, "Next page"));
