import { createElement, createSvg } from "./dom.js";

const MIN_INTERVAL_SECONDS = 0.1;
/** @type {Record<string, number>} in steps */
const SLIDER_KEY_OFFSETS = {
  ArrowLeft: -1,
  ArrowDown: -1,
  ArrowRight: 1,
  ArrowUp: 1,
  PageDown: -10,
  PageUp: 10,
  Home: Number.NEGATIVE_INFINITY,
  End: Number.POSITIVE_INFINITY,
};

/**
 * Returns a time as M:SS.S.
 * @param {number} seconds
 */
export function formatPreciseTime(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/**
 * Calls `onMove` with the horizontal distance in pixels from where `event` pressed `element`, until the release.
 * @type {(element: HTMLElement, event: PointerEvent, onMove: (distance: number) => void) => void}
 */
const trackPointerDrag = (element, event, onMove) => {
  element.setPointerCapture(event.pointerId);
  element.onpointermove = ({ clientX }) => clientX !== event.clientX && onMove(clientX - event.clientX);
  element.onpointerup = element.onpointercancel = () => {
    element.onpointermove = null;
  };
};

/** A plot of a video's scores over time, with sliders for the playhead and for both ends of an interval. */
export class ScoreBar {
  #plot = createSvg("svg", { preserveAspectRatio: "none", "aria-hidden": "true" });
  #selection = createElement("div", { className: "selection" });
  #annotations = createElement("div", { className: "annotated-intervals" });
  element = createElement("div", { className: "timeline" }, this.#plot, this.#selection, this.#annotations);
  #sliders = {
    time: this.#createSlider("time", "playhead", "Time in the video"),
    start: this.#createSlider("start", "handle start", "Start of the interval"),
    end: this.#createSlider("end", "handle end", "End of the interval"),
  };
  #values = { time: 0, start: 0, end: 0 };
  #range;
  #onMove;

  /**
   * @param {Interval} range The start and the end of the video.
   * @param {(slider: SliderName, interval: Interval, time: number) => void} onMove Receives the new values.
   */
  constructor(range, onMove) {
    this.#range = range;
    this.#onMove = onMove;
    this.#plot.setAttribute("viewBox", `${range.start} 0 ${range.end - range.start} 1`);
    for (const slider of Object.values(this.#sliders)) {
      Object.assign(slider, { ariaValueMin: String(range.start), ariaValueMax: String(range.end) });
      this.element.append(slider);
    }
    this.element.onmousedown = (event) => event.preventDefault(); // which would move the focus, and select text
    this.element.onpointerdown = (event) => event.button === 0 && this.#startDrag(event);
  }

  /** @type {(name: SliderName, className: string, ariaLabel: string) => HTMLElement} */
  #createSlider(name, className, ariaLabel) {
    /** @param {KeyboardEvent} event */
    const onkeydown = (event) => {
      const offset = SLIDER_KEY_OFFSETS[event.key];
      if (!offset || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      const stepSeconds = event.shiftKey || this.#range.end - this.#range.start < 10 ? MIN_INTERVAL_SECONDS : 1;
      this.#moveSlider(name, this.#values[name] + offset * stepSeconds);
    };
    return createElement("div", { className, ariaLabel, role: "slider", tabIndex: 0, onkeydown });
  }

  /** @param {PointerEvent} event */
  #startDrag(event) {
    const { left, width } = this.element.getBoundingClientRect();
    const secondsPerPixel = (this.#range.end - this.#range.start) / width;
    const name = event.target === this.#sliders.start ? "start" : event.target === this.#sliders.end ? "end" : "time";
    if (name === "time") this.#moveSlider(name, this.#range.start + (event.clientX - left) * secondsPerPixel);
    const initialTime = this.#values[name];
    this.#sliders[name].focus({ preventScroll: true });
    trackPointerDrag(this.element, event, (distance) =>
      this.#moveSlider(name, initialTime + distance * secondsPerPixel),
    );
  }

  /**
   * Reports a move to `time` in tenths of a second. It stays within the video, and a handle does not pass the other.
   * @type {(name: SliderName, time: number) => void}
   */
  #moveSlider(name, time) {
    const minTime = name === "end" ? this.#values.start + MIN_INTERVAL_SECONDS : this.#range.start;
    const maxTime = name === "start" ? this.#values.end - MIN_INTERVAL_SECONDS : this.#range.end;
    const clampedTime = Math.min(Math.max(Math.round(10 * time) / 10, minTime), maxTime);
    const value = Math.max(Math.min(Number(clampedTime.toFixed(3)), this.#range.end), this.#range.start);
    this.#values[name] = value;
    this.#onMove(name, { start: this.#values.start, end: this.#values.end }, value);
  }

  /**
   * Moves a handle to the playhead. If the other handle is in the way, that moves to its end of the video first.
   * @param {"start" | "end"} name
   */
  moveToPlayhead(name) {
    const { time, start, end } = this.#values;
    if (name === "start" && time >= end) this.#values.end = this.#range.end;
    if (name === "end" && time <= start) this.#values.start = this.#range.start;
    this.#moveSlider(name, time);
  }

  /** @param {number} time */
  #formatOffset(time) {
    const fraction = (time - this.#range.start) / (this.#range.end - this.#range.start);
    return `${100 * Math.min(Math.max(fraction, 0), 1)}%`;
  }

  /** @type {(element: HTMLElement, interval: Interval) => HTMLElement} */
  #positionSpan(element, { start, end }) {
    element.style.left = this.#formatOffset(start);
    element.style.right = `calc(100% - ${this.#formatOffset(end)})`;
    return element;
  }

  /** @type {(name: SliderName, time: number) => void} */
  #setValue(name, time) {
    this.#values[name] = time;
    this.#sliders[name].style.left = this.#formatOffset(time);
    Object.assign(this.#sliders[name], { ariaValueNow: time.toFixed(1), ariaValueText: formatPreciseTime(time) });
  }

  get playhead() {
    return this.#sliders.time;
  }

  /** @param {number} time */
  showTime(time) {
    this.#setValue("time", time);
  }

  /** @param {Interval} interval */
  showInterval(interval) {
    this.#setValue("start", interval.start);
    this.#setValue("end", interval.end);
    this.#positionSpan(this.#selection, interval);
  }

  /** @param {Pick<VideoTimeline, "segments" | "threshold">} timeline */
  showScores({ segments, threshold }) {
    const bars = segments.map(([start, end, score]) => {
      const height = Math.max(score, 0.03);
      const className = score >= (threshold ?? 1) ? "positive" : "";
      return createSvg("rect", { x: start, width: end - start, y: 1 - height, height, class: className });
    });
    this.#plot.replaceChildren(...bars);
  }

  /** @param {AnnotatedInterval[]} intervals */
  showAnnotations(intervals) {
    const spans = intervals.map((interval) =>
      this.#positionSpan(createElement("div", { className: interval.verdict }), interval),
    );
    this.#annotations.replaceChildren(...spans);
  }
}
