import { getFocusedConcept, pressAnnotationKey } from "./annotation-controls.js";
import { getShortcutKey } from "./dom.js";
import { getSearchConcept } from "./search-view.js";
import { getRoute, state } from "./state.js";
import { undoLastChange } from "./undo.js";

/** Returns the concept that U applies to, or "" on a page that is about no one concept. */
function getConceptInView() {
  if (getRoute().has("find")) return getFocusedConcept() ?? getSearchConcept();
  return getFocusedConcept() ?? getRoute().get("concept") ?? "";
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  // A held Enter would click the focused button repeatedly.
  if (event.repeat && event.key === "Enter" && event.target instanceof HTMLButtonElement) event.preventDefault();
  const key = getShortcutKey(event);
  if (!key || !state.overview.concepts) return;
  if (key === "u") undoLastChange(getConceptInView());
  else if (!pressAnnotationKey(key) && !document.querySelector("dialog[open]")) state.handleKey(key);
}

/**
 * Makes a double click on a button that annotates, or on the notice that its first click opens, count once.
 * @param {MouseEvent} event
 */
function discardRepeatedClick(event) {
  if (event.detail > 1 && event.target instanceof Element && event.target.closest(".single-click, #notice")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

export function bindKeyboardAndPointer() {
  document.addEventListener("keydown", handleKeyDown);
  document.addEventListener("click", discardRepeatedClick, { capture: true });
}
