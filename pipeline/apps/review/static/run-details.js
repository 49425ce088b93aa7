import { createElement, createSvg, createTable } from "./dom.js";
import { formatDecimal, formatPlural } from "./format.js";

/** @type {Record<string, string>} */
export const METRIC_LABELS = {
  map: "mAP against the ground truth",
  map_seconds: "mAP over seconds",
  temporal_map: "Temporal mAP",
  precision_at_10: "Precision at 10",
  label_precision: "Precision of the pseudo labels",
  label_recall: "Recall of the pseudo labels",
  selection_precision: "Precision of the kept examples",
  held_out_agreement: "mAP against held-out pseudo labels",
};

/** @type {(points: Record<string, number>[], xKey: string, yKeys: string[], yMax: number) => SVGElement} */
const createLineChart = (points, xKey, yKeys, yMax) => {
  const xMin = points[0][xKey];
  const xMax = points[points.length - 1][xKey];
  const scaleX = (/** @type {number} */ value) => 34 + (290 * (value - xMin)) / (xMax - xMin || 1);
  const scaleY = (/** @type {number} */ value) => 150 - (125 * value) / yMax;
  const svg = createSvg("svg", { viewBox: "0 0 335 170", role: "img" });
  for (const tick of [0, yMax / 2, yMax]) {
    svg.append(createSvg("path", { d: `M34 ${scaleY(tick)}H324`, stroke: "var(--border)" }));
    svg.append(createSvg("text", { x: 0, y: scaleY(tick) + 3 }, formatDecimal(tick)));
  }
  svg.append(createSvg("text", { x: 34, y: 165 }, `${xKey} ${xMin}`));
  svg.append(createSvg("text", { x: 324, y: 165, "text-anchor": "end" }, String(xMax)));
  for (const [index, yKey] of yKeys.entries()) {
    const color = ["var(--accent)", "var(--warning)"][index];
    const coordinates = points.map((point) => [scaleX(point[xKey]), scaleY(point[yKey])]).join(" ");
    svg.append(createSvg("polyline", { points: coordinates, fill: "none", stroke: color, "stroke-width": 2 }));
    svg.append(createSvg("text", { x: 34 + 70 * index, y: 12, style: `fill: ${color}` }, yKey));
  }
  return svg;
};

/** @type {(metrics: Overview["metrics"], baselines: Overview["baselines"]) => HTMLElement} */
const createMetricsTable = (metrics, baselines) => {
  const columns = [metrics, baselines.chance, baselines.zero_shot];
  const rows = Object.keys(metrics).map((name) => [
    METRIC_LABELS[name] ?? name,
    ...columns.map((values) => values?.[name]?.toFixed(3) ?? "–"),
  ]);
  return createTable([["", "Value", "Chance", "Zero-shot"], ...rows]);
};

/** @param {Overview} overview */
export function renderRunDetails({ curve, selectionCurve, timings, failures, metrics, baselines, notes }) {
  const losses = curve.filter((point) => "loss" in point);
  const maxLoss = Math.max(...losses.map((point) => point.loss)) || 1;
  const timingRows = timings.map(([task, seconds, count, unit]) => {
    return [task, formatPlural(count, unit.slice(0, -1)), `${seconds.toFixed(1)} s`];
  });
  const panels = {
    Notes: notes.length > 0 && notes.map((note) => createElement("p", {}, note)),
    Metrics: Object.keys(metrics).length > 0 && createMetricsTable(metrics, baselines),
    "Time per stage, when it last ran": createTable(timingRows),
    "Failures by reason": failures.length > 0 && createTable(failures),
    "Fraction of the matches kept": curve.length > 0 && createLineChart(curve, "epoch", ["kept"], 1),
    "Loss on the kept examples": losses.length > 1 && createLineChart(losses, "epoch", ["loss"], maxLoss),
    "Kept examples against the ground truth":
      selectionCurve.length > 0 && createLineChart(selectionCurve, "stage", ["precision", "recall"], 1),
  };
  const sections = Object.entries(panels).map(
    ([title, content]) => content && createElement("section", {}, createElement("h3", {}, title), content),
  );
  const summary = createElement("summary", {}, "Run details");
  return createElement("details", {}, summary, createElement("div", { id: "panels" }, sections));
}
