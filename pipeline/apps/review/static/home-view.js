import { renderChanges } from "./changes-table.js";
import { createElement, createNote } from "./dom.js";
import { renderEvaluationCharts } from "./evaluation-charts.js";
import { formatCount, formatDecimal, formatPlural } from "./format.js";
import { describeReliability } from "./precision.js";
import { renderRunDetails } from "./run-details.js";
import { backend, createConceptLink, createFlagBadge, createLink, state } from "./state.js";

const MAX_LISTED_CONCEPTS = 8;

/** @param {Concept} concept */
function renderFlaggedConcept(concept) {
  const matches = formatPlural(concept.matchCount ?? 0, "matching title");
  const positives = formatPlural(concept.positiveCount ?? 0, "predicted positive");
  const hasReliability = concept.precision || concept.earlierPrecision || concept.ap == null;
  const evidence = [
    concept.ap != null && `Its true AP is ${formatDecimal(concept.ap)}.`,
    hasReliability && describeReliability(concept),
  ];
  const note =
    concept.quality == null
      ? "It has no classifier."
      : `${matches} and ${positives}. ${evidence.filter(Boolean).join(" ")}`;
  return createElement("li", {}, createConceptLink(concept.name), createFlagBadge(concept), createNote(note));
}

/** @param {Concept[]} concepts */
function renderFlaggedConcepts(concepts) {
  /** @param {Concept} concept */
  const getSortKey = ({ flag, ap, quality }) => (flag === "low precision" ? -1 : 0) + (ap ?? quality ?? 1);
  const flagged = concepts.filter(({ flag }) => flag).sort((a, b) => getSortKey(a) - getSortKey(b));
  const unmeasuredCount = concepts.filter(
    ({ flag, ap, precision }) => !flag && ap == null && !precision?.hasPassed,
  ).length;
  const unmeasuredText =
    `${formatCount(unmeasuredCount)} of the unflagged concepts may be weak: neither a ground truth nor random ` +
    "checks have confirmed them, and a model can be confidently wrong.";
  const emptyHeading = unmeasuredCount
    ? "It is not known yet which concepts are weak"
    : "Every concept passed its measurement";
  const verb = flagged.length === 1 ? "needs" : "need";
  const heading = `${formatCount(flagged.length)} of ${formatPlural(concepts.length, "concept")} ${verb} attention`;
  const startLink = createLink("Start reviewing", { ask: "" }, "primary");
  const unlistedCount = flagged.length - MAX_LISTED_CONCEPTS;
  return [
    createElement("h2", {}, flagged.length ? heading : emptyHeading),
    unmeasuredCount > 0 && createNote(unmeasuredText),
    backend.isOnline && createElement("p", {}, startLink, " The concept with the lowest quality comes first."),
    createElement("ul", { id: "flagged-concepts" }, flagged.slice(0, MAX_LISTED_CONCEPTS).map(renderFlaggedConcept)),
    unlistedCount > 0 &&
      createNote(`Select “flagged only” in the list to see the other ${formatCount(unlistedCount)}.`),
  ];
}

export function renderHomeView() {
  const { concepts, videoCount, testCount, failures, metrics, isStale } = state.overview;
  /** @type {(value: string, label: string) => HTMLElement} */
  const createTile = (value, label) => createElement("div", {}, createElement("b", {}, value), label);
  const tiles = [
    createTile(formatCount(videoCount), testCount ? `videos, ${formatCount(testCount)} of them for testing` : "videos"),
    createTile(formatCount(failures.reduce((sum, [, count]) => sum + count, 0)), "unreadable or damaged"),
    createTile(formatCount(concepts.reduce((sum, concept) => sum + concept.annotationCount, 0)), "annotations"),
    "map" in metrics && createTile(metrics.map.toFixed(3), "mAP against the ground truth"),
  ];
  const staleText = "Annotations or concepts have changed since this model was trained.";
  const offlineText =
    "Annotations made here are stored in this browser. Save them and move the file beside the job file: the next command adds them to the job's `reviewed` file.";
  return [
    isStale && createElement("p", { className: "warning" }, staleText),
    renderChanges(state.overview),
    renderFlaggedConcepts(concepts),
    createElement("div", { id: "totals" }, tiles),
    !backend.isOnline && createNote(offlineText),
    renderEvaluationCharts(state.overview.charts),
    renderRunDetails(state.overview),
  ];
}
