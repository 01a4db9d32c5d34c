// Formats numbers and times for display. A missing value is shown as a dash, never as zero.

const MISSING_VALUE = "–";
const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];

const allowMissing = (format) => (value) =>
  (value === null || value === undefined ? MISSING_VALUE : format(value));

export const formatCount = allowMissing(INTEGER_FORMAT.format);
export const formatRate = allowMissing((value) =>
  (value && value < 9.95 ? value.toFixed(1) : formatCount(value)));
export const formatPercent = allowMissing((fraction) => `${(100 * fraction).toFixed(1)}%`);
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatDuration = allowMissing((seconds) => {
  const [unitSeconds, symbol] =
    DURATION_UNITS.find(([unitSeconds]) => seconds >= unitSeconds) ?? DURATION_UNITS.at(-1);
  return `${formatRate(seconds / unitSeconds).replace(/\.0$/, "")} ${symbol}`;
});

export function formatRelativeTime(epochSeconds) {
  const offsetSeconds = Math.round(epochSeconds - Date.now() / 1000);
  if (!offsetSeconds) return "now";
  return offsetSeconds > 0 ? `in ${formatDuration(offsetSeconds)}` : `${formatDuration(-offsetSeconds)} ago`;
}
