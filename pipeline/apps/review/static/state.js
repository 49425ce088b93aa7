import { createElement } from "./dom.js";
import { createOfflineBackend, report } from "./offline.js";
import { serverBackend } from "./server.js";

export const backend = report ? createOfflineBackend(report) : serverBackend;

/** `overview` is set before any view is rendered. The question view sets the handlers. */
export const state = {
  overview: /** @type {Overview} */ ({}),
  handleKey: (/** @type {string} */ _key) => {},
  handleRetraining: () => {},
};

/** Returns the parameters in the URL's fragment, which select the view: `concept`, and optionally `ask` or `find`. */
export const getRoute = () => new URLSearchParams(location.hash.slice(1));

/** @param {Record<string, string>} route */
export const formatRoute = (route) => `#${new URLSearchParams(route)}`;

/** @type {(label: Child, route: Record<string, string>, className?: string) => HTMLAnchorElement} */
export const createLink = (label, route, className = "") =>
  createElement("a", { href: formatRoute(route), className }, label);

/** @param {string} concept */
export const createConceptLink = (concept) => createLink(concept, { concept });

/** @param {Concept} concept */
export const createFlagBadge = ({ flag }) => flag && createElement("span", { className: "flag" }, flag);

/** Makes main.js load the overview and render the views again. */
export const requestRefresh = () => document.dispatchEvent(new CustomEvent("refresh"));
