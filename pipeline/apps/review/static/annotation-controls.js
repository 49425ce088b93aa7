import { getTargetKey, recordAnnotation } from "./annotation-changes.js";
import { createButton, createElement, getElement } from "./dom.js";
import { getRoute, requestRefresh } from "./state.js";

/** @type {WeakMap<Element, {key: string, concept: string, showVerdict: (verdict: Verdict) => void}>} */
const controlStates = new WeakMap();

/**
 * Returns the Right and Wrong buttons for `concept` in a video, or in its `interval`, or null for a test video.
 *
 * They show `interval.verdict` or else `example.verdict`, keep that field current, and record each change for undo.
 * Y and N press them while the focus is in them, or if they are the first controls of its card, dialog or question.
 * `onAnnotated` is called after each change, including an undo, while they are in the document.
 * @param {Pick<Example, "id" | "title" | "isTest" | "verdict">} example
 * @param {string} concept
 * @param {{interval?: Interval & {verdict?: Verdict}, onAnnotated?: (verdict: Verdict) => void}} options
 */
export function createAnnotationControls(example, concept, { interval, onAnnotated } = {}) {
  if (!concept || example.isTest) return null; // training never reads a test video
  const { id, title } = example;
  const target = { id, concept, interval: interval && { start: interval.start, end: interval.end } };
  const subject = interval ?? example;
  const key = getTargetKey(target);
  let shownVerdict = subject.verdict ?? null;

  /** @type {(value: "right" | "wrong", label: string, shortcut: string) => HTMLButtonElement} */
  const createToggle = (value, label, shortcut) => {
    const toggleVerdict = () => {
      const canRerank = getRoute().size === 1 && getRoute().has("concept");
      const actions = canRerank && createButton("Rerank", requestRefresh, { title: "Reorder the cards" });
      const options = { title: title ?? id, previous: shownVerdict, actions };
      recordAnnotation(target, shownVerdict === value ? null : value, options);
    };
    return createButton([createElement("b", {}, label), ` for ${concept}`], toggleVerdict, {
      name: `${value} ${key}`,
      className: value,
      title: `Annotate as ${value} (${shortcut})`,
      ariaKeyShortcuts: shortcut,
      ariaPressed: String(shownVerdict === value),
    });
  };
  const buttons = [createToggle("right", "Right", "Y"), createToggle("wrong", "Wrong", "N")];
  const controls = createElement("div", { className: "annotation-controls single-click" }, buttons);

  /** @param {Verdict} verdict */
  const showVerdict = (verdict) => {
    shownVerdict = verdict;
    subject.verdict = verdict;
    for (const button of buttons) button.ariaPressed = String(button.className === verdict);
    onAnnotated?.(verdict);
  };
  controlStates.set(controls, { key, concept, showVerdict });
  return controls;
}

/** Returns the controls that the keys apply to, given the focus. */
function findFocusedControls() {
  const focused = document.activeElement;
  const scope = focused?.closest(".card") ?? document.querySelector("dialog[open]") ?? getElement("question");
  return focused?.closest(".annotation-controls") ?? scope?.querySelector(".annotation-controls");
}

/** Returns the concept of the controls that the keys apply to, if there are any. */
export function getFocusedConcept() {
  const controls = findFocusedControls();
  return controls ? controlStates.get(controls)?.concept : undefined;
}

/**
 * Presses the focused controls' button for `key`, and returns whether there is one.
 * @param {string} key
 */
export function pressAnnotationKey(key) {
  const buttons = [...(findFocusedControls()?.querySelectorAll("button") ?? [])];
  const button = buttons.find(({ ariaKeyShortcuts }) => ariaKeyShortcuts?.toLowerCase() === key);
  button?.click();
  return Boolean(button);
}

document.addEventListener("verdictchange", (event) => {
  const { key, verdict } = /** @type {CustomEvent} */ (event).detail;
  for (const controls of document.querySelectorAll(".annotation-controls")) {
    if (controlStates.get(controls)?.key === key) controlStates.get(controls)?.showVerdict(verdict);
  }
});
