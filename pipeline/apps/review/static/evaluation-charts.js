import { createElement, createNote } from "./dom.js";
import { formatCount, formatDecimal, formatPercent, formatPlural, formatThreshold } from "./format.js";
import { createMarker, createPlot, createPolyline } from "./plot.js";
import { createConceptLink } from "./state.js";

const DASHED_LINE = { "stroke-dasharray": "5 4" };
const CALIBRATION_CAPTION =
  "Not measured: this is what the scores imply if they are probabilities. A misleading concept can be far worse.";

/** @type {(title: string, chart: Child, caption: string) => HTMLElement} */
export const createFigure = (title, chart, caption) => {
  const figcaption = createElement("figcaption", {}, createNote(caption));
  return createElement("figure", {}, createElement("h3", {}, title), chart, figcaption);
};

/** @param {ConceptCurve["points"][number]} point */
const describeCurvePoint = ([threshold, precision, recall]) =>
  `precision ${formatDecimal(precision)} and recall ${formatDecimal(recall)} at a score of ${formatThreshold(threshold)}`;

/**
 * Returns the index of the last point that reaches the curve's threshold, or -1.
 * @param {ConceptCurve} curve
 */
export const findOperatingIndex = ({ points, threshold }) =>
  points.findLastIndex(([score]) => threshold !== null && score >= threshold);

/** @param {ConceptCurve} curve a curve with at least one point */
export function createPrecisionRecallChart(curve) {
  const { basis, points } = curve;
  const summary = new Set([points[0], points[points.length >> 1], points[points.length - 1]].map(describeCurvePoint));
  const svg = createPlot(`Precision-recall curve: ${[...summary].join("; ")}.`, "Recall", "Precision");
  const coordinates = points.map(([, precision, recall]) => [recall, precision]);
  svg.append(
    createPolyline(coordinates, basis === "calibration" ? DASHED_LINE : {}),
    ...points.map((point) => createMarker(point[2], point[1], describeCurvePoint(point), { r: 2 })),
  );
  const point = points[findOperatingIndex(curve)];
  const ring = { r: 6, fill: "none", stroke: "var(--warning)", "stroke-width": 2 };
  if (point) svg.append(createMarker(point[2], point[1], describeCurvePoint(point), ring));
  return svg;
}

/** @param {EvaluationCharts} charts */
export function createMeanCurveChart({ basis, meanCurve }) {
  const summary = meanCurve
    .filter((_, index) => index % 5 === 0)
    .map(([recall, mean]) => `${formatDecimal(mean)} at recall ${recall}`);
  const svg = createPlot(`Mean precision of the concepts: ${summary.join(", ")}.`, "Recall", "Precision");
  const lowerEdge = meanCurve.map(([recall, , lowerQuartile]) => [recall, lowerQuartile]);
  const upperEdge = meanCurve.map(([recall, , , upperQuartile]) => [recall, upperQuartile]).reverse();
  svg.append(
    createPolyline([...lowerEdge, ...upperEdge], { fill: "var(--accent)", "fill-opacity": 0.18, stroke: "none" }),
    createPolyline(meanCurve, basis === "calibration" ? DASHED_LINE : {}),
  );
  return svg;
}

/** @param {EvaluationCharts["reliability"]} bins */
export function createReliabilityChart(bins) {
  const descriptions = bins.map(
    ([score, fraction, count]) =>
      `${formatPercent(fraction)} of ${formatPlural(count, "pair")} true at a score of ${formatDecimal(score)}`,
  );
  const svg = createPlot(`Reliability diagram: ${descriptions.join("; ")}.`, "Score", "Fraction that is true");
  const diagonal = [0, 1].map((value) => [value, value]);
  svg.append(
    createPolyline(diagonal, { ...DASHED_LINE, stroke: "var(--muted)", "stroke-width": 1 }),
    createPolyline(bins),
    ...bins.map(([score, fraction, count], index) =>
      createMarker(score, fraction, descriptions[index], { r: Math.min(2 + 1.5 * Math.log10(count), 8) }),
    ),
  );
  return svg;
}

/** @param {Confusion} confusion */
function renderConfusion([concept, confusedWith, count, total]) {
  const bar = createElement("div", {});
  bar.style.width = formatPercent(count / total);
  return createElement(
    "li",
    {},
    createElement("span", {}, createConceptLink(concept), " taken for ", createConceptLink(confusedWith)),
    createElement("span", {}, `${formatCount(count)} of ${formatCount(total)}`),
    createElement("div", { className: "bar" }, bar),
  );
}

/** @type {(confusions: Confusion[], basis: Basis) => Child} */
export const renderConfusions = (confusions, basis) => {
  const source = basis === "truth" ? "the ground truth" : "the test videos' pseudo labels, which can be wrong";
  const caption = `Videos of the first concept that score higher for the second, by ${source}.`;
  const list = createElement("ul", { className: "confusions" }, confusions.map(renderConfusion));
  return confusions.length > 0 && createFigure("Confused concepts", list, caption);
};

/** @param {EvaluationCharts} charts */
export function renderEvaluationCharts(charts) {
  const { basis, isHeldOut, meanCurve, reliability, confusions } = charts;
  const source = `Against the ground truth of the ${isHeldOut ? "test" : "training"} videos.`;
  const curveCaption = `The mean and the middle half of the concepts. ${basis === "truth" ? source : CALIBRATION_CAPTION}`;
  const reliabilityCaption = `Below the diagonal, the scores are too high. A larger dot has more pairs. ${source}`;
  return createElement(
    "section",
    { id: "evaluation", className: "charts" },
    meanCurve.length > 0 && createFigure("Precision and recall", createMeanCurveChart(charts), curveCaption),
    reliability.length > 0
      ? createFigure("Reliability", createReliabilityChart(reliability), reliabilityCaption)
      : createFigure("Reliability", null, "Only a ground truth can show whether the scores are probabilities."),
    renderConfusions(confusions, basis),
  );
}

/** @param {ConceptCurve} curve */
export function describeBasis({ basis, positiveCount }) {
  const sources = {
    truth: `From the ground truth, with ${formatPlural(positiveCount ?? 0, "true video")}.`,
    annotations: `From random checks, of which ${formatCount(positiveCount)} were right. The recall is an estimate.`,
    calibration: CALIBRATION_CAPTION,
  };
  return sources[basis];
}

/**
 * Returns the report's figure, on which no threshold can be selected.
 * @param {ConceptCurve} curve
 */
export function renderConceptCurve(curve) {
  const { points, threshold } = curve;
  let decision = "It has no threshold, so it is never a positive.";
  if (threshold !== null) {
    const subject = findOperatingIndex(curve) >= 0 ? "The ring is the last point that reaches" : "No point reaches";
    decision = `${subject} its threshold of ${formatThreshold(threshold)}.`;
  }
  const chart = points.length > 0 && createPrecisionRecallChart(curve);
  return createFigure("Precision and recall", chart, `${describeBasis(curve)} ${decision}`);
}
