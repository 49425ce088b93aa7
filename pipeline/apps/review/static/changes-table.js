import { createButton, createElement, createNote, createTable, replaceContent } from "./dom.js";
import { formatCount, formatDecimal, formatPlural } from "./format.js";
import { createConceptLink } from "./state.js";

const COLLAPSED_CHANGE_COUNT = 20;
/** @typedef {"positiveCount" | "ap" | "quality"} ComparedMetric */
/** @type {{key: ComparedMetric, label: string, format: typeof formatCount}[]} */
const COMPARED_METRICS = [
  { key: "positiveCount", label: "Positives", format: formatCount },
  { key: "ap", label: "True AP", format: formatDecimal },
  { key: "quality", label: "Quality", format: formatDecimal },
];

/**
 * Returns the difference between the displayed values, or null unless both models have one.
 * @type {(concept: Concept, key: ComparedMetric) => number | null}
 */
const computeMetricChange = (concept, key) => {
  const [before, after] = [concept.previous?.[key], concept[key]];
  return before == null || after == null ? null : Number(after.toFixed(2)) - Number(before.toFixed(2));
};

/** @type {(concept: Concept, key: ComparedMetric) => boolean} */
const hasMetricFallen = (concept, key) => key !== "positiveCount" && (computeMetricChange(concept, key) ?? 0) < 0;

/** @param {Concept} concept */
const hasConceptFallen = (concept) => COMPARED_METRICS.some(({ key }) => hasMetricFallen(concept, key));

/** @param {Concept} concept */
function computeChangeSize(concept) {
  const [count, ap, quality] = COMPARED_METRICS.map(({ key }) => Math.abs(computeMetricChange(concept, key) ?? 0));
  return Math.max(ap, quality) + count / ((concept.positiveCount ?? 0) + count + 5) / 10;
}

/** @type {(concept: Concept, metric: (typeof COMPARED_METRICS)[number]) => Child} */
const renderMetricChange = (concept, { key, format }) => {
  if (!computeMetricChange(concept, key)) return format(concept[key]);
  const text = `${format(concept.previous?.[key])} → ${format(concept[key])}`;
  const hasFallen = hasMetricFallen(concept, key);
  return createElement("span", { className: hasFallen ? "warning" : "" }, text, hasFallen && " ▼");
};

/**
 * Returns the comparison of the current model with the one that it replaced, if there is one.
 * @param {Overview} overview
 */
export function renderChanges({ concepts, modelKey, previousModelKey, heldBack, status }) {
  /** @type {(heading: string, ...children: Child[]) => HTMLElement} */
  const createSection = (heading, ...children) =>
    createElement("section", { id: "changes" }, createElement("h3", {}, heading), children);
  if (heldBack) return createSection("The last run's model was held back, so nothing changed");
  if (status?.unchangedModelKey === modelKey) {
    return createSection("The last retraining changed nothing", createNote(`Model ${modelKey} is still current.`));
  }
  if (!previousModelKey) return null;
  const metrics = COMPARED_METRICS.filter(({ key }) =>
    concepts.some((concept) => computeMetricChange(concept, key) !== null),
  );
  const gapText = "Its positives and quality are unknown, since no review or report was opened while it was current.";
  const hasGap = !concepts.some(({ previous }) => previous?.quality != null);
  const note = createNote(`Model ${modelKey} replaced ${previousModelKey}. `, hasGap && gapText);
  if (!metrics.length) return createSection("There is no comparison with the previous model", note);

  const changed = concepts
    .filter((concept) => computeChangeSize(concept) > 0)
    .sort((a, b) => +hasConceptFallen(b) - +hasConceptFallen(a) || computeChangeSize(b) - computeChangeSize(a));
  const header = ["Concept", "Annotations", ...metrics.map(({ label }) => label)];
  /** @param {Concept} concept */
  const createRow = (concept) => [
    createConceptLink(concept.name),
    formatCount(concept.annotationCount),
    ...metrics.map((metric) => renderMetricChange(concept, metric)),
  ];
  const container = createElement("div", {});
  /** @param {number} rowCount */
  function showRows(rowCount) {
    const hiddenCount = changed.length - rowCount;
    const showAll = () => showRows(changed.length);
    const button = hiddenCount > 0 && createButton(`Show the other ${formatCount(hiddenCount)}`, showAll);
    replaceContent(container, createTable([header, ...changed.slice(0, rowCount).map(createRow)]), button);
  }
  if (changed.length) showRows(COLLAPSED_CHANGE_COUNT);
  const fallenCount = changed.filter(hasConceptFallen).length;
  const fallenText = fallenCount ? `, and ${formatCount(fallenCount)} fell` : "";
  const heading = `Since the previous model, ${formatPlural(changed.length, "concept")} changed${fallenText}`;
  return createSection(heading, note, container);
}
