import { createConceptSelect } from "./concept-select.js";
import { createButton, createElement, getShortcutKey, replaceContent } from "./dom.js";
import { formatPercent } from "./format.js";
import { fetchClip, Playback } from "./playback.js";
import { AnnotationPanel } from "./player-annotations.js";
import { formatPreciseTime, ScoreBar } from "./score-bar.js";
import { getJson } from "./server.js";
import { state } from "./state.js";

const END_PREVIEW_SECONDS = 1; // played before an interval's end when that is moved

let isPlayerMuted = true; // shared by all players, so that the choice outlasts a question

/** @param {Example} example */
export function prefetchClip({ id, start }) {
  if (state.overview.hasVideos) fetchClip(id, start ?? 0);
}

/** Loops the selected interval, which is first the example's best moment, above the scores of a concept or a query. */
class Player {
  #playButton = createButton("Pause", () => this.#togglePlayback(), { title: "Play or pause (K)" });
  #muteButton = createButton("", () => this.#setMuted(!isPlayerMuted));
  #timeText = createElement("span", { className: "player-time", role: "timer" });
  #subjectLabel = createElement("label", { className: "score-subject" });
  #barPlaceholder = createElement("div", { className: "timeline-placeholder" });
  #predictions = createElement("div", { className: "muted top-predictions" });
  #errorText = createElement("p", { className: "error", role: "alert" });
  /** @type {ScoreBar | undefined} Exists once the timeline is loaded, if the video has times. */
  #bar;
  #range = { start: 0, end: Number.POSITIVE_INFINITY };
  #interval = this.#range;
  #chosenConcept = ""; // the user's choice in this player, which replaces both the query and the page's concept
  #latestRequestId = 0;
  #example;
  #pageConcept;
  #query;
  #playback;
  #panel;

  /**
   * @param {Example} example
   * @param {string} concept
   * @param {boolean} isQuestion
   */
  constructor(example, concept, isQuestion) {
    const { hasVideos } = state.overview;
    this.#example = example;
    this.#pageConcept = concept;
    this.#query = example.query ?? "";
    this.#panel = new AnnotationPanel(example, isQuestion, (interval) =>
      this.#selectInterval(interval, interval.start),
    );
    this.#playback = new Playback(example.id, example.start ?? 0, (error) => this.#showPlayback(error));
    this.#playback.video.onclick = () => this.#togglePlayback();
    this.#setMuted(isPlayerMuted);
    const buttons = hasVideos && [this.#playButton, this.#muteButton];
    this.element = createElement(
      "div",
      { className: "player", onkeydown: (event) => this.#handleKey(event) },
      hasVideos && this.#playback.video,
      this.#errorText,
      createElement("div", { className: "row player-toolbar" }, buttons, this.#timeText, this.#subjectLabel),
      this.#barPlaceholder,
      this.#panel.element,
      this.#predictions,
    );
    if (concept) this.#panel.showAnnotations(concept, { verdict: example.verdict, intervals: [] });
    this.#setLoop({ start: example.start ?? 0, end: example.end ?? this.#range.end });
    this.#seekTo(example.start ?? 0);
    this.#loadTimeline();
    this.#watchAnnotations();
  }

  /** Reloads the timeline whenever the server confirms an annotation, once one of this video has changed. */
  #watchAnnotations() {
    const listeners = new AbortController();
    let hasChanged = false;
    /** @param {Event} event */
    const recordChange = (event) => {
      hasChanged ||= JSON.parse(/** @type {CustomEvent} */ (event).detail.key)[0] === this.#example.id;
    };
    const reloadTimeline = () => {
      if (!this.element.isConnected) listeners.abort();
      else if (hasChanged) this.#loadTimeline();
    };
    document.addEventListener("verdictchange", recordChange, { signal: listeners.signal });
    document.addEventListener("annotated", reloadTimeline, { signal: listeners.signal });
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const key = getShortcutKey(event);
    if (key === "k") this.#togglePlayback();
    else if (key === "i" || key === "o") this.#bar?.moveToPlayhead(key === "i" ? "start" : "end");
  }

  #togglePlayback() {
    this.#playback.setPaused(!this.#playback.isPaused);
  }

  /** @param {boolean} isMuted */
  #setMuted(isMuted) {
    isPlayerMuted = isMuted;
    this.#playback.video.muted = isMuted;
    this.#muteButton.textContent = isMuted ? "Unmute" : "Mute";
  }

  /** @param {Error} [error] */
  #showPlayback(error) {
    const { time, isPaused } = this.#playback;
    const duration = Number.isFinite(this.#range.end) ? ` / ${formatPreciseTime(this.#range.end)}` : "";
    if (error) this.#errorText.textContent = `The video cannot be played: ${error.message}`;
    if (state.overview.hasVideos || duration) this.#timeText.textContent = formatPreciseTime(time) + duration;
    // Replacing the text node on every frame would cancel a click on it.
    const label = isPaused ? "Play" : "Pause";
    if (this.#playButton.textContent !== label) this.#playButton.textContent = label;
    this.#bar?.showTime(time);
  }

  /** @param {Interval} interval */
  #setLoop({ start, end }) {
    this.#playback.loopStart = start;
    this.#playback.loopEnd = end;
  }

  /** @param {number} time */
  #seekTo(time) {
    this.#playback.time = time;
    this.#errorText.textContent = "";
    if (state.overview.hasVideos) this.#playback.seekTo(time);
    else this.#showPlayback();
  }

  /** @type {(interval: Interval, time: number) => void} */
  #selectInterval(interval, time) {
    this.#interval = interval;
    this.#bar?.showInterval(interval);
    this.#panel.showInterval(interval, true);
    this.#setLoop(interval);
    this.#seekTo(time);
  }

  /** @type {(slider: SliderName, interval: Interval, time: number) => void} */
  #handleSliderMove(slider, interval, time) {
    if (slider === "time") {
      this.#setLoop({ start: this.#interval.start, end: this.#range.end });
      this.#seekTo(time);
    } else {
      const isPreviewed = slider === "end" && state.overview.hasVideos && !this.#playback.isPaused;
      this.#selectInterval(interval, isPreviewed ? Math.max(time - END_PREVIEW_SECONDS, interval.start) : time);
    }
  }

  /** @param {VideoTimeline["segments"]} segments */
  #createBar(segments) {
    const { start, end } = this.#example;
    this.#range = { start: segments[0][0], end: segments[segments.length - 1][1] };
    this.#interval = { start: start ?? this.#range.start, end: end ?? this.#range.end };
    this.#bar = new ScoreBar(this.#range, (...move) => this.#handleSliderMove(...move));
    this.#bar.showInterval(this.#interval);
    this.#barPlaceholder.replaceWith(this.#bar.element);
    this.#panel.showInterval(this.#interval, false);
    this.#setLoop(this.#interval);
    this.#showPlayback();
  }

  /**
   * Shows what the scores are of, in a list of the concepts. Its first option is for the query or the top prediction.
   * @param {string} topConcept
   */
  #showSubject(topConcept) {
    const firstLabel = this.#query ? `“${this.#query}”` : this.#pageConcept ? "" : `${topConcept} (top prediction)`;
    const selected = this.#chosenConcept || (firstLabel ? "" : this.#pageConcept);
    const select = createConceptSelect(selected, firstLabel, (concept, isPointer) => {
      this.#chosenConcept = concept;
      this.#panel.element.inert = true; // its buttons are for the previous concept
      this.#bar?.showScores({ segments: [], threshold: null });
      this.#loadTimeline();
      if (isPointer) (this.#bar?.playhead ?? this.#playButton).focus({ preventScroll: true });
    });
    replaceContent(this.#subjectLabel, "Score of ", select);
  }

  async #loadTimeline() {
    const requestId = ++this.#latestRequestId;
    const { id } = this.#example;
    const concept = this.#chosenConcept || this.#pageConcept;
    try {
      /** @type {VideoTimeline} */
      let timeline = await getJson("timeline", { id, concept });
      if (requestId !== this.#latestRequestId) return;
      const labels = timeline.concepts.map(([name, score]) => `${name} ${formatPercent(score)}`);
      this.#predictions.textContent = labels.length ? `Top predictions: ${labels.join(", ")}.` : "";
      if (!this.#bar && timeline.segments.length) this.#createBar(timeline.segments);
      this.#barPlaceholder.remove();
      if (!this.#subjectLabel.hasChildNodes()) this.#showSubject(timeline.scoredConcept ?? "");
      this.#panel.showAnnotations(concept, timeline);
      this.#panel.element.inert = false;
      this.#bar?.showAnnotations(timeline.intervals);
      if (this.#bar && this.#query && !this.#chosenConcept) {
        // This request is separate, because the first one for free text waits for the text encoder to load.
        timeline = await getJson("timeline", { id, concept, query: this.#query });
        if (requestId !== this.#latestRequestId) return;
        if (timeline.scoredConcept !== null) {
          this.#query = ""; // no encoder of the job reads free text
          this.#showSubject(timeline.scoredConcept);
        }
      }
      this.#bar?.showScores(timeline);
    } catch (error) {
      this.#errorText.textContent = `The scores cannot be shown: ${/** @type {Error} */ (error).message}`;
    }
  }
}

/**
 * Returns a player that shows the scores of `example.query`, or else of `concept`, and annotates `concept`.
 * @type {(example: Example, concept: string, options?: {isQuestion?: boolean}) => HTMLElement}
 */
export const createPlayer = (example, concept, { isQuestion = false } = {}) =>
  new Player(example, concept, isQuestion).element;
