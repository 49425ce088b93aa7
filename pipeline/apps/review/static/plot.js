import { createSvg } from "./dom.js";

const PLOT_AREA = { left: 48, top: 10, width: 280, height: 190 };
const PLOT_TICKS = [0, 0.25, 0.5, 0.75, 1];

/**
 * Returns the SVG coordinates of a point whose values are from 0 to 1.
 * @type {(x: number, y: number) => [number, number]}
 */
export const scalePoint = (x, y) => [PLOT_AREA.left + x * PLOT_AREA.width, PLOT_AREA.top + (1 - y) * PLOT_AREA.height];

/**
 * Returns a chart with a grid, and with two labeled axes from 0 to 1. Screen readers read `description` instead.
 * @type {(description: string, xLabel: string, yLabel: string) => SVGElement}
 */
export const createPlot = (description, xLabel, yLabel) => {
  const svg = createSvg("svg", { class: "chart", viewBox: "0 0 340 240", role: "img", "aria-label": description });
  const [left, bottom] = scalePoint(0, 0);
  const [right, top] = scalePoint(1, 1);
  for (const tick of PLOT_TICKS) {
    const [x, y] = scalePoint(tick, tick);
    svg.append(
      createSvg("path", { d: `M${left} ${y}H${right}M${x} ${top}V${bottom}`, stroke: "var(--border)" }),
      createSvg("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, String(tick)),
      createSvg("text", { x, y: bottom + 16, "text-anchor": "middle" }, String(tick)),
    );
  }
  const [centerX, centerY] = scalePoint(0.5, 0.5);
  svg.append(
    createSvg("text", { x: centerX, y: bottom + 34, "text-anchor": "middle" }, xLabel),
    createSvg("text", { transform: `translate(11 ${centerY}) rotate(-90)`, "text-anchor": "middle" }, yLabel),
  );
  return svg;
};

/** @type {(points: number[][], attributes?: Record<string, string | number>) => SVGElement} */
export const createPolyline = (points, attributes = {}) => {
  const coordinates = points.map(([x, y]) => scalePoint(x, y)).join(" ");
  const style = { fill: "none", stroke: "var(--accent)", "stroke-width": 2, "stroke-linejoin": "round" };
  return createSvg("polyline", { points: coordinates, ...style, ...attributes });
};

/** @type {(x: number, y: number, tooltip: string, attributes?: Record<string, string | number>) => SVGElement} */
export const createMarker = (x, y, tooltip, attributes = {}) => {
  const [cx, cy] = scalePoint(x, y);
  const marker = createSvg("circle", { cx, cy, r: 3, fill: "var(--accent)", ...attributes });
  marker.append(createSvg("title", {}, tooltip));
  return marker;
};
