import { createButton, createElement, createNote, getElement, replaceContent, showError } from "./dom.js";
import { formatPlural } from "./format.js";
import { METRIC_LABELS } from "./run-details.js";
import { getJson, postJson } from "./server.js";
import { backend, createLink, requestRefresh, state } from "./state.js";

/** @type {Promotion | null} */
let lastPromotion = null;
let isPromoting = false;

/** @type {(label: string, model: string, properties: Partial<HTMLButtonElement>) => HTMLButtonElement} */
const createPromoteButton = (label, model, properties) => {
  const promoteModel = async () => {
    if (isPromoting) return;
    isPromoting = true;
    showError(null);
    button.textContent = "Loading the model…";
    try {
      lastPromotion = await postJson("promote", { model });
      requestRefresh();
    } catch (error) {
      button.textContent = label;
      showError(error);
    }
    isPromoting = false;
  };
  const button = createButton(label, promoteModel, { className: "single-click", ...properties });
  return button;
};

/** @param {unknown} value */
const formatSetting = (value) =>
  value == null ? "not set" : typeof value === "string" ? value : JSON.stringify(value);

/** @type {(row: HistoryRow, displayedModel: string) => HTMLElement} */
const renderModel = (row, displayedModel) => {
  const date = new Date(row.created_at).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  const metrics = Object.entries(METRIC_LABELS)
    .filter(([name]) => row.metrics[name] != null)
    .map(([name, label]) => createElement("li", {}, `${label} `, createElement("b", {}, row.metrics[name].toFixed(3))));
  const settings = Object.entries(row.changed_settings).map(([name, { from, to }]) =>
    createElement("li", {}, createElement("code", {}, name), `: ${formatSetting(from)} → ${formatSetting(to)}`),
  );
  const isInUse = row.is_current && row.model === displayedModel;
  const heading = createElement(
    "h3",
    {},
    createElement("code", {}, row.model),
    row.is_current && createElement("span", { className: "flag current" }, "current"),
    !row.is_current && row.model === displayedModel && createElement("span", { className: "flag" }, "shown here"),
  );
  const item = createElement(
    "li",
    { ariaCurrent: String(row.is_current) },
    createElement(
      "div",
      { className: "row" },
      heading,
      !isInUse &&
        row.can_promote &&
        createPromoteButton("Promote", row.model, { ariaLabel: `Promote model ${row.model}` }),
    ),
    createNote(date, row.video_count != null && ` · ${formatPlural(row.video_count, "video")}`),
    row.held_back && createElement("p", { className: "warning" }, `It was held back: ${row.held_back}.`),
    metrics.length > 0 ? createElement("ul", { className: "metrics" }, metrics) : createNote("It has no metrics."),
    settings.length > 0 && [
      createNote("Settings that differ from the model below:"),
      createElement("ul", {}, settings),
    ],
    !row.can_promote && createNote("It cannot be promoted: its files or the record of its encoders are missing."),
  );
  item.dataset.model = row.model;
  return item;
};

/** @param {Promotion} promotion */
const renderPromotion = ({ model, previous, notes }) =>
  createElement(
    "div",
    { id: "promotion", role: "status" },
    createElement(
      "p",
      { className: "row" },
      `Model ${model} is now current.`,
      previous &&
        previous !== model &&
        createPromoteButton(`Return to ${previous}`, previous, { name: "previous model" }),
    ),
    notes.map((note) => createNote(note)),
  );

export async function renderHistoryView() {
  /** @type {{models: HistoryRow[], displayedModel: string}} */
  const { models, displayedModel } = await getJson("history");
  const currentModel = models.find((row) => row.is_current)?.model;
  return [
    createElement("h2", {}, "Model history"),
    createNote(
      "The newest model comes first. Predictions, the exports and this app use the current one. ",
      "Models may be evaluated on different videos, so their metrics are not a paired comparison.",
    ),
    lastPromotion && lastPromotion.model === currentModel && renderPromotion(lastPromotion),
    createElement("ol", { id: "history" }, ...models.map((row) => renderModel(row, displayedModel))),
  ];
}

/** Shows, above every view, whether the last run's model was held back. */
export function showModelNotice() {
  const { heldBack, modelKey } = state.overview;
  getElement("history-link").hidden = !backend.isOnline;
  getElement("model-notice").hidden = !heldBack;
  replaceContent(
    getElement("model-notice"),
    heldBack && [
      `The newest model, ${heldBack.model}, was held back: ${heldBack.reason}. These pages still show ${modelKey}. `,
      backend.isOnline && createLink("Compare or promote it", { history: "" }),
    ],
  );
}
