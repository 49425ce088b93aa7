import { createButton, createElement, createNote, replaceContent, showError } from "./dom.js";
import { createFigure, createPrecisionRecallChart, describeBasis, findOperatingIndex } from "./evaluation-charts.js";
import { formatPercent, formatThreshold } from "./format.js";
import { createMarker, scalePoint } from "./plot.js";
import { getJson, postJson } from "./server.js";
import { requestRefresh, state } from "./state.js";
import { pushUndo, registerUndoHandler } from "./undo.js";

const MAX_POINTER_DISTANCE = 60; // in the chart's units, so that a touch beside the curve can scroll the page

/**
 * The selected threshold that is not saved yet. It outlasts a new rendering of the page.
 * @type {{key: string, threshold: number} | null}
 */
let unsavedSelection = null;

registerUndoHandler("threshold", (data) => postJson("threshold/undo", data).then(requestRefresh));

/** @type {(curve: ConceptCurve, saved: SavedThreshold) => string} */
const describeSavedThreshold = ({ threshold }, { isSaved }) => {
  if (threshold === null) return "No threshold reaches its saved precision, so it is never a positive.";
  if (!isSaved) return `It uses the default threshold of ${threshold}.`;
  return `Its threshold of ${formatThreshold(threshold)} is saved. Predictions and the exports use it.`;
};

/** @type {(target: number, saved: SavedThreshold) => string} */
const describeRefit = (target, { isRefitMeasured }) => {
  const goal = `its own threshold, for an expected precision of ${formatPercent(target)}`;
  return isRefitMeasured
    ? `A retrained model gets ${goal} on the ground truth. If none reaches that, the concept has no positives.`
    : `A retrained model gets ${goal}. Without a ground truth, that is a score of ${formatPercent(target)}.`;
};

/**
 * Returns the index of the point that is nearest to the pointer, or -1 if none is near.
 * @type {(event: PointerEvent, chart: SVGElement, points: ConceptCurve["points"]) => number}
 */
const findNearestPoint = (event, chart, points) => {
  const matrix = /** @type {SVGSVGElement} */ (chart).getScreenCTM()?.inverse();
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(matrix);
  const distances = points.map(([, precision, recall]) => {
    const [x, y] = scalePoint(recall, precision);
    return Math.hypot(x - pointer.x, y - pointer.y);
  });
  const minimum = Math.min(...distances);
  return event.pointerType !== "touch" || minimum < MAX_POINTER_DISTANCE ? distances.indexOf(minimum) : -1;
};

/**
 * Returns a concept's precision-recall curve, with the controls that select and save a threshold on it.
 * @type {(concept: string, curve: ConceptCurve) => Promise<HTMLElement>}
 */
export const renderThresholdEditor = async (concept, curve) => {
  /** @type {SavedThreshold} */
  const saved = await getJson("threshold", { concept });
  const { points } = curve;
  const model = state.overview.modelKey;
  const key = JSON.stringify([model, concept]);
  let isPending = false;

  /** @type {(label: string, route: string, getThreshold?: () => number) => HTMLButtonElement} */
  const createAction = (label, route, getThreshold) => {
    const applyChange = async () => {
      if (isPending || button.ariaDisabled === "true") return;
      isPending = true;
      showError(null);
      try {
        const threshold = getThreshold?.();
        const data = await postJson(route, { model, concept, threshold });
        const change =
          threshold === undefined ? "Removed the threshold" : `Saved the threshold ${formatThreshold(threshold)}`;
        pushUndo({ kind: "threshold", concept, description: `${change} of ${concept}.`, data });
        unsavedSelection = null;
        requestRefresh();
      } catch (error) {
        isPending = false;
        showError(error);
      }
    };
    const button = createButton(label, applyChange, { name: route, className: "single-click" });
    return button;
  };
  const slider = createElement("input", { type: "range", name: "threshold", min: "0", max: `${points.length - 1}` });
  slider.ariaLabel = `Threshold of ${concept}, from high precision to high recall`;
  const saveButton = createAction("Save threshold", "threshold", () => points[slider.valueAsNumber][0]);
  const removeButton = createAction("Remove threshold", "threshold/remove");
  // Unlike `disabled`, this lets a button keep the focus.
  removeButton.ariaDisabled = String(!saved.isSaved);
  const readout = createElement("p", { id: "threshold-point" });
  const refitNote = createNote(saved.target !== null && describeRefit(saved.target, saved));
  const chart = points.length > 0 && createPrecisionRecallChart(curve);

  if (chart) {
    const cursor = createMarker(0, 0, "The selected threshold", { r: 4.5, fill: "var(--text)" });
    chart.append(cursor);
    /** @param {number} index */
    const showPoint = (index) => {
      const [threshold, precision, recall, expectedPrecision] = points[index];
      const [x, y] = scalePoint(recall, precision);
      cursor.setAttribute("cx", String(x));
      cursor.setAttribute("cy", String(y));
      slider.value = String(index);
      const figures = `precision ${formatPercent(precision)}, recall ${formatPercent(recall)}`;
      replaceContent(readout, createElement("b", {}, `Threshold ${formatThreshold(threshold)}`), `: ${figures}`);
      slider.ariaValueText = readout.textContent;
      const isSaved = saved.isSaved && threshold === curve.threshold;
      saveButton.ariaDisabled = String(isSaved);
      saveButton.classList.toggle("primary", !isSaved);
      refitNote.textContent = describeRefit((isSaved && saved.target) || expectedPrecision, saved);
      if (!isSaved) refitNote.prepend("After you save: ");
    };
    /** @param {number} index */
    const selectPoint = (index) => {
      if (index < 0) return;
      unsavedSelection = { key, threshold: points[index][0] };
      showPoint(index);
    };
    slider.oninput = () => selectPoint(slider.valueAsNumber);
    chart.onpointerdown = (event) => {
      if (event.button !== 0) return;
      event.preventDefault(); // the default moves the focus away from the slider
      slider.focus({ preventScroll: true });
      selectPoint(findNearestPoint(event, chart, points));
    };
    chart.onpointermove = (event) => {
      if (event.buttons === 1) selectPoint(findNearestPoint(event, chart, points));
    };
    const threshold = unsavedSelection?.key === key ? unsavedSelection.threshold : curve.threshold;
    showPoint(Math.max(findOperatingIndex({ ...curve, threshold }), 0));
  }

  const ringNote = findOperatingIndex(curve) >= 0 ? " The ring marks the threshold in use." : "";
  const figure = createFigure("Threshold", [chart, chart && [slider, readout]], describeBasis(curve) + ringNote);
  figure.id = "threshold";
  figure.append(
    createElement("p", { id: "threshold-state", role: "status" }, describeSavedThreshold(curve, saved)),
    createElement("p", { className: "row" }, chart && saveButton, removeButton),
    chart ? refitNote : createNote("It has no curve. Check its precision, or add a video of it to the ground truth."),
  );
  return figure;
};
