import { createCardGrid } from "./cards.js";
import { renderConceptDefinition } from "./concept-definition.js";
import { createButton, createElement, createNote, getElement } from "./dom.js";
import { renderConceptCurve, renderConfusions } from "./evaluation-charts.js";
import { formatCount, formatDecimal, formatPlural } from "./format.js";
import { describeReliability } from "./precision.js";
import { backend, createFlagBadge, createLink } from "./state.js";
import { renderThresholdEditor } from "./threshold-editor.js";

const COLLAPSED_CARD_COUNT = 6;
const SECTIONS = [
  ["best", "Best videos", "the highest scores, reranked by your annotations"],
  ["missed", "Possibly missed", "no title match, but a score above 25%"],
  ["kept", "Kept", "a title match that training kept, with a score of 50% or more"],
  ["doubtful", "Kept, but doubtful", "a title match that training kept, with a score under 50%"],
  ["rejected", "Rejected", "a title match that training rejected"],
  ["skipped", "Skipped", "random checks whose annotation would narrow the precision's interval"],
  ["annotated", "Annotated", "press a selected button again to remove the annotation"],
];
const expandedSections = new Set();

/** @param {ConceptMetrics} metrics */
function describeMetrics({ matchCount, keptCount, positiveCount, quality, ap }) {
  const parts = [
    matchCount != null && `${formatPlural(matchCount, "matching title")}, ${formatCount(keptCount)} kept`,
    positiveCount != null && formatPlural(positiveCount, "predicted positive"),
    quality != null && `quality ${formatDecimal(quality)}`,
    ap != null && `true AP ${formatDecimal(ap)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** @type {(concept: string, curve: ConceptCurve) => Promise<HTMLElement>} */
const renderConceptCharts = async (concept, curve) => {
  const figure = backend.isOnline ? await renderThresholdEditor(concept, curve) : renderConceptCurve(curve);
  const confusions = renderConfusions(curve.confusions, curve.basis);
  return createElement("section", { id: "evaluation", className: "charts" }, figure, confusions);
};

function focusThresholdEditor() {
  getElement("threshold").scrollIntoView();
  getElement("threshold").querySelector("input")?.focus({ preventScroll: true });
}

/** @type {(concept: string, rerender: () => void) => Promise<Child>} */
export const renderConceptView = async (concept, rerender) => {
  const page = await backend.getConceptPage(concept);
  const sections = SECTIONS.map(([id, title, description]) => {
    const examples = page.sections[id];
    const visible = expandedSections.has(`${id} ${concept}`) ? examples : examples.slice(0, COLLAPSED_CARD_COUNT);
    const expandSection = () => {
      expandedSections.add(`${id} ${concept}`);
      rerender();
    };
    const heading = createElement("h3", {}, `${title} `, createElement("span", { className: "muted" }, description));
    const grid = createCardGrid(visible, page.name, id);
    const expandButton = visible.length < examples.length && createButton(`Show ${examples.length}`, expandSection);
    return examples.length > 0 && createElement("section", { id }, heading, grid, expandButton);
  });
  const canAsk = backend.isOnline && page.quality != null;
  const links = [
    canAsk && createLink("Answer questions", { concept, ask: "" }, "primary"),
    canAsk && createLink("Check its precision", { concept, ask: "checks" }, "button"),
    backend.isOnline && page.curve && createButton("Choose a threshold", focusThresholdEditor),
    createLink("Find videos to annotate", { concept, find: concept }, "button"),
  ];
  return [
    createElement("h2", {}, page.name, createFlagBadge(page)),
    createNote(describeMetrics(page)),
    page.previous && createNote(`Previous model: ${describeMetrics(page.previous) || "no classifier"}`),
    createElement("p", {}, [describeReliability(page), ...page.advice].join(" ")),
    createElement("p", { className: "row" }, links),
    await renderConceptDefinition(page),
    sections,
    page.curve && (await renderConceptCharts(page.name, page.curve)),
  ];
};
