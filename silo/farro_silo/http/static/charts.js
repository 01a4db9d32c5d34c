// SVG charts. Sizes are attributes and colours are classes, because the CSP forbids inline styles.

import { h } from "./dom.js";
import { formatPercent, pluralize } from "./format.js";
import { HISTORY_LENGTH } from "./rates.js";

const COLOUR_COUNT = 8;

export const getColourClass = (index) => `colour-${index % COLOUR_COUNT}`;

/** Draws the hash ring. Each silo's thousands of ranges are merged into one arc. */
export function renderRing(silos, getShare) {
  const owners = silos.filter(getShare);
  const gap = owners.length > 1 ? 0.7 : 0;
  const circle = { cx: 100, cy: 100, r: 80, pathLength: 100, transform: "rotate(-90 100 100)" };
  let start = 0;
  const arcs = owners.map((silo) => {
    const length = 100 * getShare(silo);
    const visibleLength = Math.max(length - gap, 0.1);
    const angle = (2 * Math.PI * (start + length / 2)) / 100;
    const arc = h("circle", {
      ...circle,
      class: `arc ${getColourClass(silos.indexOf(silo))}`,
      "stroke-dasharray": `${visibleLength} ${100 - visibleLength}`,
      "stroke-dashoffset": -(start + gap / 2),
    }, h("title", {}, `${silo.name}: ${formatPercent(getShare(silo))}`));
    const labelPosition = { x: 100 + 80 * Math.sin(angle), y: 100 - 80 * Math.cos(angle) };
    start += length;
    return [arc, length > 7 && h("text", { ...labelPosition, class: "share" }, `${Math.round(length)}%`)];
  });
  const label = `The ring, shared by ${pluralize(owners.length, "silo")}`;
  return h("svg", { class: "ring", viewBox: "0 0 200 200", role: "img", "aria-label": label },
    !owners.length && h("circle", { ...circle, class: "unowned" }),
    arcs,
    h("text", { x: 100, y: 93, class: "total" }, owners.length),
    h("text", { x: 100, y: 120, class: "unit" }, owners.length === 1 ? "silo" : "silos"));
}

/** Creates an SVG element whose 100 by 20 view box is stretched to the size that the CSS sets. */
const renderInlineChart = (className, ...children) =>
  h("svg", { class: className, viewBox: "0 0 100 20", preserveAspectRatio: "none", "aria-hidden": "true" },
    children);

export function renderSparkline(values = []) {
  if (values.length < 2) return renderInlineChart("sparkline");
  const maxValue = Math.max(...values) || 1;
  const step = 100 / (Math.min(Math.max(values.length, 15), HISTORY_LENGTH) - 1);
  const left = 100 - step * (values.length - 1);
  const points = values
    .map((value, index) => `${left + index * step},${19 - (17 * value) / maxValue}`)
    .join("L");
  return renderInlineChart("sparkline",
    h("path", { class: "area", d: `M${left},20L${points}L100,20Z` }),
    h("path", { class: "line", d: `M${points}` }));
}

export const renderBar = (fraction) =>
  renderInlineChart("bar", h("path", { d: `M0,0H${100 * fraction || 0}V20H0Z` }));
