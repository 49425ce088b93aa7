/** @typedef {number | null | undefined} OptionalNumber */

/** @param {OptionalNumber} value */
export const formatCount = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));

/** @param {OptionalNumber} value */
export const formatDecimal = (value) => (value == null ? "–" : value.toFixed(2));

/** @param {OptionalNumber} value */
export const formatPercent = (value) => (value == null ? "–" : `${Math.round(100 * value)}%`);

/**
 * Returns three significant digits, or more for a threshold that would otherwise be rounded to 1.
 * @param {number} value
 */
export const formatThreshold = (value) =>
  value > 0.99 && value < 1 ? value.toFixed(Math.ceil(-Math.log10(1 - value)) + 1) : value.toPrecision(3);

/** @type {(count: number, noun: string) => string} */
export const formatPlural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} seconds */
export const formatTime = (seconds) =>
  `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
