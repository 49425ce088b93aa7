import { renderConceptEditor } from "./concept-editor.js";
import { showConceptList } from "./concept-list.js";
import { renderConceptView } from "./concept-view.js";
import { createButton, getElement, replaceContent, showError } from "./dom.js";
import { formatPlural } from "./format.js";
import { renderHistoryView, showModelNotice } from "./history-view.js";
import { renderHomeView } from "./home-view.js";
import { bindKeyboardAndPointer } from "./input-events.js";
import { hideNotice, showNotice } from "./notice.js";
import { downloadAnnotations, listLocalAnnotations } from "./offline.js";
import { renderQuestionView } from "./question-view.js";
import { bindSearchForm, renderSearchView } from "./search-view.js";
import { getJson, postJson } from "./server.js";
import { backend, createLink, getRoute, requestRefresh, state } from "./state.js";

let latestViewId = 0;
let isPolling = false;

async function showView() {
  const viewId = ++latestViewId;
  const { concept = "", ask, find, concepts } = Object.fromEntries(getRoute());
  state.handleKey = () => {};
  try {
    let content;
    if (ask !== undefined && backend.isOnline) content = await renderQuestionView(concept, ask === "checks");
    else if (getRoute().has("history") && backend.isOnline) content = await renderHistoryView();
    else if (concepts !== undefined && backend.isOnline) content = await renderConceptEditor(concepts);
    else if (find) content = await renderSearchView(find);
    else content = concept ? await renderConceptView(concept, showView) : renderHomeView();
    if (viewId === latestViewId) replaceContent(getElement("view"), content);
  } catch (error) {
    showError(error);
  }
}

function updateActionButton() {
  const button = getElement("action");
  if (backend.isOnline) {
    const { newAnnotationCount: count, status } = state.overview;
    const label = count ? `Retrain with ${formatPlural(count, "new annotation")}` : "Retrain";
    button.textContent = status?.isRunning ? "Retraining…" : label;
    button.disabled = Boolean(status?.isRunning);
  } else {
    const annotations = listLocalAnnotations();
    const unsavedCount = annotations.filter(({ saved }) => !saved).length;
    button.textContent = unsavedCount ? `Save ${formatPlural(unsavedCount, "new annotation")}` : "Save annotations";
    button.disabled = !annotations.length;
  }
}

async function loadOverview() {
  state.overview = await backend.getOverview();
  getElement("name").textContent = state.overview.name;
  updateActionButton();
  showConceptList();
}

/** Shows the new model's results, except on a page where the user may be annotating, which stays as it is. */
async function showRetrainedModel() {
  await loadOverview();
  const isAsking = getRoute().has("ask");
  const isAnnotating = isAsking || Boolean(document.querySelector("#view .card, dialog[open]"));
  if (isAsking) state.handleRetraining();
  if (!isAnnotating) {
    showModelNotice();
    await showView();
  }
  showNotice(
    state.overview.heldBack ? "Retraining has finished, but the new model was held back." : "Retraining has finished.",
    isAnnotating && !isAsking && createButton("Update this page", requestRefresh),
    getRoute().size > 0 && createLink("See what changed", {}),
  );
}

async function pollRetraining() {
  if (isPolling) return;
  isPolling = true;
  try {
    for (;;) {
      /** @type {RetrainingStatus} */
      const status = await getJson("status");
      state.overview.status = status;
      updateActionButton();
      getElement("save-status").textContent = status.isRunning ? status.message.slice(0, 80) : "";
      if (status.error) throw new Error(`Retraining failed: ${status.error}`);
      if (!status.isRunning) break;
      await new Promise((resolve) => setTimeout(resolve, 400));
    }
  } finally {
    isPolling = false;
  }
  await showRetrainedModel();
}

async function loadPage() {
  await loadOverview();
  showModelNotice();
  await showView();
  if (state.overview.status?.isRunning) await pollRetraining();
}

getElement("action").onclick = () => {
  showError(null);
  if (backend.isOnline) postJson("retrain", {}).then(pollRetraining).catch(showError);
  else downloadAnnotations();
  updateActionButton();
};
bindSearchForm();
window.onhashchange = async () => {
  if (!state.overview.concepts) return; // `loadPage` shows the new route once the overview has loaded
  showError(null);
  hideNotice();
  showModelNotice();
  showConceptList();
  await showView();
  getElement("view").focus({ preventScroll: true });
  window.scrollTo(0, 0);
};
bindKeyboardAndPointer();
document.addEventListener("refresh", () => loadPage().catch(showError));
document.addEventListener("annotated", (event) => {
  const { detail } = /** @type {CustomEvent} */ (event);
  if (!state.overview.concepts) return;
  if (detail) {
    state.overview.newAnnotationCount = detail.newAnnotationCount;
    state.overview.concepts = state.overview.concepts.map((concept) =>
      concept.name === detail.concept.name ? detail.concept : concept,
    );
    showConceptList();
  }
  updateActionButton();
});
loadPage().catch(showError);
