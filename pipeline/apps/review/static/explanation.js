import { waitForAnnotations } from "./annotation-changes.js";
import { createButton, createElement, createNote, openDialog, replaceContent } from "./dom.js";
import { formatDecimal, formatPercent, formatTime } from "./format.js";
import { getJson } from "./server.js";
import { backend, createConceptLink, state } from "./state.js";

/**
 * Returns the start and end of each value's bar, in tenths of a percent. Rounding the running total, and not each
 * value, makes the displayed values sum to the displayed score.
 * @param {number[]} values
 */
function computeWaterfall(values) {
  let total = 0;
  return values.map((value) => {
    const start = Math.round(1000 * total);
    total += value;
    return [start, Math.round(1000 * total)];
  });
}

/** @param {number} tenths of a percent */
const formatContribution = (tenths) => `${tenths < 0 ? "−" : tenths > 0 ? "+" : ""}${Math.abs(tenths / 10).toFixed(1)}`;

/** @param {Explanation} explanation */
function renderContributions({ terms }) {
  const bars = computeWaterfall(terms.map(([, value]) => value));
  const minimum = Math.min(0, ...bars.flat());
  const range = Math.max(1000, ...bars.flat()) - minimum;
  /** @type {(label: Child, start: number, end: number, text: string, className: string) => HTMLElement} */
  const createRow = (label, start, end, text, className) => {
    const bar = createElement("div", {});
    bar.style.marginLeft = `${(100 * (Math.min(start, end) - minimum)) / range}%`;
    bar.style.width = `${(100 * Math.abs(end - start)) / range}%`;
    return createElement(
      "tr",
      { className },
      createElement("th", { scope: "row" }, label),
      createElement("td", { className: "bar" }, start !== end && bar),
      createElement("td", { className: "value" }, text),
    );
  };
  const rows = terms.map(([name, , description], index) => {
    const [start, end] = bars[index];
    const label = [name, createElement("span", { className: "muted" }, description)];
    return createRow(label, start, end, formatContribution(end - start), end < start ? "negative" : "positive");
  });
  const total = bars[bars.length - 1][1];
  const totalRow = createRow("Score", 0, total, `${(total / 10).toFixed(1)}%`, "total");
  return createElement("table", { className: "contributions" }, rows, totalRow);
}

/** @param {Pick<Example, "id" | "start" | "end">} video */
function createThumbnail(video) {
  const src = state.overview.hasVideos && backend.getStripUrl({ title: null, isTest: false, verdict: null, ...video });
  const image = src && createElement("img", { src, alt: "", className: "strip" });
  if (image) image.onerror = () => image.replaceWith(createNote("The video's file cannot be read."));
  return image;
}

/** @param {Neighbor} neighbor */
function renderNeighbor({ id, title, similarity, labels, rejected }) {
  const items = [...new Set([...labels, ...rejected])].map((name, index) => [
    index > 0 && ", ",
    createConceptLink(name),
    rejected.includes(name) && " (rejected)",
  ]);
  return createElement(
    "li",
    {},
    createThumbnail({ id }),
    createElement("div", { title: id }, title ?? id),
    createNote(items, ` · similarity ${formatDecimal(similarity)}`),
  );
}

/** @type {(example: Example, explanation: Explanation, cardNote: string | false) => Child} */
const renderExplanation = (example, explanation, cardNote) => {
  const { concept, score, modelScore, annotation, labelText, moment, neighbors, notes } = explanation;
  const interval = moment && `${formatTime(moment.start)}–${formatTime(moment.end)}`;
  return [
    createElement("h2", {}, `Why it scores ${formatPercent(score)} for `, createConceptLink(concept)),
    createNote(example.title ?? example.id),
    cardNote && createElement("p", { className: "warning" }, cardNote),
    annotation &&
      createElement("p", {}, `It is annotated as ${annotation}. The model scores it ${formatPercent(modelScore)}.`),
    renderContributions(explanation),
    createElement("h3", {}, "Its label in training"),
    createElement("p", {}, labelText),
    moment && [
      createElement("h3", {}, `Best moment: ${interval}, with a score of ${formatPercent(moment.score)}`),
      createThumbnail({ id: example.id, start: moment.start, end: moment.end }),
    ],
    neighbors.length > 0 && [
      createElement("h3", {}, "Nearest training examples"),
      createElement("ul", { className: "neighbors" }, neighbors.map(renderNeighbor)),
    ],
    notes.map((note) => createNote(note)),
  ];
};

/**
 * Opens a dialog that explains the score of `concept`, or of the video's top concept if that is empty.
 * `describeCardScore` returns why the card shows another score, if it does.
 * @type {(example: Example, concept: string, describeCardScore?: (result: Explanation) => string | false) => Promise<void>}
 */
export const openExplanation = async (example, concept, describeCardScore = () => false) => {
  if (document.getElementById("explanation")) return;
  const content = createElement("div", { id: "explanation", tabIndex: -1 }, createNote("Explaining the score…"));
  const dialog = openDialog(content);
  dialog.ariaLabel = "Why this score";
  content.focus();
  content.onclick = ({ target }) => {
    if (target instanceof HTMLAnchorElement) dialog.close();
  };
  try {
    await waitForAnnotations();
    /** @type {Explanation} */
    const explanation = await getJson("explanation", { id: example.id, concept });
    replaceContent(content, renderExplanation(example, explanation, describeCardScore(explanation)));
  } catch (error) {
    const message = error instanceof Error ? error.message : String(error);
    replaceContent(content, createElement("p", { className: "error", role: "alert" }, message));
  }
};

/**
 * `isQueryScore` says that `example.score` is that of a search query.
 * @type {(example: Example, concept: string, isQueryScore: boolean) => Child}
 */
export const createExplainButton = (example, concept, isQueryScore) => {
  const { modelKey } = state.overview;
  /** @param {Explanation} explanation */
  const describeCardScore = ({ model }) => {
    if (model !== modelKey) return "The card is from the previous model. Reload the page to see this one's scores.";
    return isQueryScore && `The card's ${formatPercent(example.score)} is its score for the query “${example.query}”.`;
  };
  const properties = { className: "explain", name: `explain ${example.id}` };
  const explainScore = () => openExplanation(example, concept, describeCardScore);
  return backend.isOnline && createButton("Why this score", explainScore, properties);
};
