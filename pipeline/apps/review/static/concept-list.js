import { createButton, createElement, getElement, replaceContent } from "./dom.js";
import { formatCount, formatDecimal } from "./format.js";
import { createConceptLink, createFlagBadge, getRoute, state } from "./state.js";

/** @type {{key: keyof ConceptMetrics, label: string, format: typeof formatCount, help: string}[]} */
const COLUMNS = [
  { key: "matchCount", label: "Titles", format: formatCount, help: "Training videos whose text matches the concept" },
  {
    key: "positiveCount",
    label: "Positives",
    format: formatCount,
    help: "Videos that score 0.5 or more, after annotations",
  },
  { key: "quality", label: "Quality", format: formatDecimal, help: "Estimated from the model's scores, from 0 to 1" },
  { key: "ap", label: "True AP", format: formatDecimal, help: "Average precision against the ground truth" },
];
/** @type {keyof ConceptMetrics | "name" | null} */
let sortKey = null;
let isDescending = false;
let rowLimit = 100;

/** @type {(a: Concept, b: Concept) => number} */
const compareConcepts = (a, b) => {
  if (!sortKey) return 0;
  const order = sortKey === "name" ? a.name.localeCompare(b.name) : (a[sortKey] ?? -1) - (b[sortKey] ?? -1);
  return isDescending ? -order : order;
};

/** @type {(key: keyof ConceptMetrics | "name", label: string, help?: string) => HTMLElement} */
const createHeaderCell = (key, label, help = "") => {
  const sortByColumn = () => {
    isDescending = sortKey === key && !isDescending;
    sortKey = key;
    showConceptList();
  };
  const direction = isDescending ? "descending" : "ascending";
  const ariaSort = sortKey === key ? direction : "none";
  return createElement("th", { title: help, ariaSort }, createButton(label, sortByColumn));
};

export function showConceptList() {
  const { concepts } = state.overview;
  const filterText = getElement("filter").value.trim().toLowerCase();
  const filtered = concepts
    .filter(({ name, flag }) => name.toLowerCase().includes(filterText) && (flag || !getElement("flagged").checked))
    .sort(compareConcepts);
  const columns = COLUMNS.filter(({ key }) => concepts.some((concept) => concept[key] != null));
  const headerCells = columns.map(({ key, label, help }) => createHeaderCell(key, label, help));
  replaceContent(getElement("headings"), createElement("tr", {}, createHeaderCell("name", "Concept"), headerCells));
  const selectedName = getRoute().get("concept");
  const rows = filtered.slice(0, rowLimit).map((concept) => {
    const nameCell = createElement("td", {}, createConceptLink(concept.name), createFlagBadge(concept));
    const cells = columns.map(({ key, format }) => createElement("td", {}, format(concept[key])));
    return createElement("tr", { ariaCurrent: concept.name === selectedName ? "page" : null }, nameCell, cells);
  });
  replaceContent(getElement("rows"), rows);
  getElement("more").hidden = filtered.length <= rowLimit;
  getElement("more").textContent = `Show more of ${formatCount(filtered.length)}`;
}

getElement("filter").oninput = showConceptList;
getElement("flagged").onchange = showConceptList;
getElement("more").onclick = () => {
  rowLimit += 500;
  showConceptList();
};
