import { getTargetKey } from "./annotation-changes.js";
import { createAnnotationControls } from "./annotation-controls.js";
import { createButton, createElement, createNote, replaceContent } from "./dom.js";
import { formatPreciseTime } from "./score-bar.js";

let annotationPanelCount = 0; // gives each panel its own group of radio buttons

/** @param {Interval} interval */
const formatInterval = ({ start, end }) => `${formatPreciseTime(start)}–${formatPreciseTime(end)}`;

/** The player's Right and Wrong buttons, for the whole video or for the selected interval, and its annotated intervals. */
export class AnnotationPanel {
  #groupName = `annotation scope ${++annotationPanelCount}`;
  #videoRadio = this.#createRadio(true);
  #intervalRadio = this.#createRadio(false);
  #intervalText = createElement("span", { className: "player-time" });
  #intervalLabel = createElement("label", { hidden: true }, this.#intervalRadio, " only ", this.#intervalText);
  #controls = createElement("div", {});
  #intervalList = createElement("p", { className: "row interval-list" });
  #scope = createElement(
    "p",
    { className: "row", role: "radiogroup", ariaLabel: "What to annotate" },
    createElement("label", {}, this.#videoRadio, " Annotate the whole video"),
    this.#intervalLabel,
  );
  element = createElement("div", { className: "annotation-panel" }, this.#scope, this.#controls, this.#intervalList);
  #concept = "";
  /** @type {Pick<VideoTimeline, "verdict" | "intervals">} */
  #stored = { verdict: null, intervals: [] };
  /** @type {Interval | undefined} */
  #interval;
  #example;
  #isQuestion;
  #onSelect;

  /**
   * @param {Example} example
   * @param {boolean} isQuestion A question has its own buttons for the whole video.
   * @param {(interval: Interval) => void} onSelect Called for a click on an annotated interval.
   */
  constructor(example, isQuestion, onSelect) {
    this.#example = example;
    this.#isQuestion = isQuestion;
    this.#onSelect = onSelect;
  }

  /** @param {boolean} checked */
  #createRadio(checked) {
    const onchange = () => this.#showControls();
    return createElement("input", { type: "radio", name: this.#groupName, checked, onchange });
  }

  #createControls() {
    const { id, isTest } = this.#example;
    const concept = this.#concept;
    if (isTest) return createNote("A test video cannot be annotated in the app.");
    if (!concept) return createNote("To annotate this video, choose a concept above.");
    const example = { ...this.#example, verdict: this.#stored.verdict };
    if (this.#videoRadio.checked) return !this.#isQuestion && createAnnotationControls(example, concept);
    const key = getTargetKey({ id, concept, interval: this.#interval });
    const annotated = this.#stored.intervals.find((interval) => getTargetKey({ id, concept, interval }) === key);
    const interval = this.#interval && { ...this.#interval, verdict: annotated?.verdict };
    return createAnnotationControls(example, concept, { interval });
  }

  #showControls() {
    this.#scope.hidden = this.#example.isTest || !this.#concept;
    replaceContent(this.#controls, this.#createControls());
  }

  /**
   * Shows the stored annotations. The buttons are replaced only for another concept, since they may be more recent.
   * @type {(concept: string, stored: Pick<VideoTimeline, "verdict" | "intervals">) => void}
   */
  showAnnotations(concept, stored) {
    const hasChanged = concept !== this.#concept || !concept;
    this.#concept = concept;
    this.#stored = stored;
    if (hasChanged) this.#showControls();
    const buttons = stored.intervals
      .toSorted((a, b) => a.start - b.start)
      .map(({ start, end, verdict }) =>
        createButton(`${formatInterval({ start, end })} ${verdict}`, () => this.#onSelect({ start, end }), {
          className: verdict,
          title: "Select this interval, to change or remove its annotation",
        }),
      );
    replaceContent(this.#intervalList, buttons.length > 0 && `Annotated for ${concept}:`, buttons);
  }

  /**
   * Shows the selected interval. With `isChosen`, the buttons then apply to it.
   * @type {(interval: Interval, isChosen: boolean) => void}
   */
  showInterval(interval, isChosen) {
    this.#interval = interval;
    this.#intervalText.textContent = formatInterval(interval);
    this.#intervalLabel.hidden = false;
    if (!isChosen) return;
    this.#intervalRadio.checked = true;
    this.#showControls();
  }
}
