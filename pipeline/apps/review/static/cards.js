import { createAnnotationControls } from "./annotation-controls.js";
import { createButton, createElement, createNote, openDialog } from "./dom.js";
import { createExplainButton } from "./explanation.js";
import { formatPercent, formatTime } from "./format.js";
import { createPlayer, prefetchClip } from "./player.js";
import { sendRequest } from "./server.js";
import { backend, state } from "./state.js";

/** @param {Example} example */
export function describeExample({ score, start, end, isTest }) {
  const interval = start != null && end != null && end - start >= 2 && `${formatTime(start)}–${formatTime(end)}`;
  const parts = [score != null && `score ${formatPercent(score)}`, interval, isTest && "test video"];
  return parts.filter(Boolean).join(" · ");
}

/**
 * Replaces a strip that failed to load by the reason, which only a request of its own can read.
 * @param {HTMLImageElement} strip
 */
async function showStripError(strip) {
  const message = await sendRequest(strip.src).then(
    () => "The preview did not load. Reload the page.",
    (error) => error.message,
  );
  strip.replaceWith(createElement("span", { className: "strip-error", title: message }, message));
}

/** @type {(example: Example, concept: string) => Child} */
const createPreview = (example, concept) => {
  const src = state.overview.hasVideos && backend.getStripUrl(example);
  const strip = src && createElement("img", { src, alt: "", loading: "lazy" });
  if (!backend.isOnline) return strip;
  if (strip) strip.onerror = () => showStripError(strip);
  const title = example.title ?? example.id;
  const openPlayer = () =>
    openDialog(createElement("h2", {}, title), createNote(example.id), createPlayer(example, concept));
  const properties = { className: "play", ariaLabel: `Play ${title}`, onpointerenter: () => prefetchClip(example) };
  return createButton(strip || "Details", openPlayer, properties);
};

/** @type {(example: Example, concept: string, section: string) => HTMLElement} */
const createCard = (example, concept, section) => {
  const { id, title, verdict } = example;
  const isQueryScore = section === "content" && Boolean(example.query);
  const caption = createElement("span", {}, describeExample(example));
  /** @param {Verdict} newVerdict */
  const onAnnotated = (newVerdict) => {
    card.className = `card ${newVerdict ?? ""}`;
    if (example.score == null || isQueryScore) return;
    const modelScore = verdict ? null : example.score; // unknown if the card was rendered with an annotation
    const score = newVerdict ? Number(newVerdict === "right") : modelScore;
    caption.textContent = describeExample({ ...example, score });
  };
  const card = createElement(
    "article",
    { className: `card ${verdict ?? ""}` },
    createPreview(example, concept),
    createElement("div", { className: "text", title: id }, title ?? id),
    createElement("footer", {}, caption, createExplainButton(example, concept, isQueryScore)),
    createAnnotationControls(example, concept, { onAnnotated }),
  );
  card.dataset.id = id;
  return card;
};

/**
 * An annotation changes only its card's score, buttons and border, so no card moves until the view is rendered again.
 * @type {(examples: Example[], concept: string, section: string) => HTMLElement}
 */
export const createCardGrid = (examples, concept, section) => {
  const cards = examples.map((example) => createCard(example, concept, section));
  return createElement("div", { className: "cards" }, cards);
};
