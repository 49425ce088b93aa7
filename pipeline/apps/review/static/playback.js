import { createElement } from "./dom.js";
import { buildUrl, sendRequest } from "./server.js";

const CLIP_SECONDS = 5; // the server transcodes a video in clips of this length
const CLIP_TOLERANCE_SECONDS = 0.05;
const MAX_CACHED_CLIPS = 24;

/** @type {Map<string, Promise<Blob>>} */
const clipCache = new Map();

/** @type {(id: string, start: number) => Promise<Blob>} */
export const fetchClip = (id, start) => {
  const url = buildUrl("/media/clip", { id, start, end: start + CLIP_SECONDS });
  const clip = clipCache.get(url) ?? sendRequest(url).then((response) => response.blob());
  clipCache.set(url, clip);
  clip.catch(() => clipCache.delete(url));
  if (clipCache.size > MAX_CACHED_CLIPS) clipCache.delete([...clipCache.keys()][0]);
  return clip;
};

/** Plays a video as a sequence of clips. All times are seconds in the whole video. */
export class Playback {
  video = createElement("video", { muted: true, playsInline: true });
  isPaused = false;
  time = 0;
  /** On reaching `loopEnd`, playback continues at `loopStart`. */
  loopStart = 0;
  loopEnd = Number.POSITIVE_INFINITY;
  /** @type {number | null} The start of the clip in `video`, or null while another is being loaded. */
  #clipStart = null;
  /** @type {Promise<Blob> | null} */
  #pendingClip = null;
  #seekCount = 0;
  #frameRequestId = 0;
  #id;
  #origin;
  #onChange;

  /**
   * @param {string} id
   * @param {number} origin Clips start at multiples of CLIP_SECONDS from this time, so that seeks reuse them.
   * @param {(error?: Error) => void} onChange Called when `time` or `isPaused` has changed, or a clip has failed.
   */
  constructor(id, origin, onChange) {
    this.#id = id;
    this.#origin = origin;
    this.#onChange = onChange;
    this.time = origin;
    this.video.ontimeupdate = () => this.#updateTime();
    this.video.onended = () => this.#clipStart !== null && this.seekTo(this.#getNextTime(this.#clipStart));
    this.video.onerror = () => onChange(new Error("this browser cannot decode H.264 and AAC."));
    this.video.onplaying = () => {
      if (this.#clipStart !== null) fetchClip(id, this.#getClipStart(this.#getNextTime(this.#clipStart)));
      this.#updateTime();
    };
  }

  /** @param {number} time */
  #getClipStart(time) {
    const clipIndex = Math.floor((time - this.#origin + CLIP_TOLERANCE_SECONDS) / CLIP_SECONDS);
    return Math.max(this.#origin + clipIndex * CLIP_SECONDS, 0);
  }

  /**
   * Returns the time at which playback continues after the loaded clip.
   * @param {number} clipStart
   */
  #getNextTime(clipStart) {
    const clipEnd = clipStart + CLIP_SECONDS;
    // Where the duration is unknown, a short clip is the only sign of the video's end.
    const isLast = Number.isFinite(this.loopEnd)
      ? clipEnd > this.loopEnd - 0.2
      : this.video.duration < CLIP_SECONDS - 1;
    return isLast ? this.loopStart : clipEnd;
  }

  #updateTime() {
    cancelAnimationFrame(this.#frameRequestId);
    if (this.#clipStart === null || this.video.paused) return;
    this.time = this.#clipStart + this.video.currentTime;
    if (this.time >= this.loopEnd) this.seekTo(this.loopStart);
    else this.#onChange();
    this.#frameRequestId = requestAnimationFrame(() => this.#updateTime());
  }

  /** @param {Blob} clip */
  #loadClip(clip) {
    URL.revokeObjectURL(this.video.src);
    this.video.src = URL.createObjectURL(clip);
    return new Promise((resolve) => this.video.addEventListener("loadedmetadata", resolve, { once: true }));
  }

  /** @param {number} time */
  async seekTo(time) {
    const seekId = ++this.#seekCount;
    const clipStart = this.#getClipStart(time);
    this.time = time;
    this.#onChange();
    try {
      if (clipStart !== this.#clipStart) {
        this.#clipStart = null;
        this.video.pause();
        await Promise.allSettled([this.#pendingClip]); // so that a drag does not request every clip that it passes
        if (seekId !== this.#seekCount) return;
        this.#pendingClip = fetchClip(this.#id, clipStart);
        const clip = await this.#pendingClip;
        if (seekId === this.#seekCount) await this.#loadClip(clip);
        if (seekId !== this.#seekCount) return;
        this.#clipStart = clipStart;
      }
      this.video.currentTime = Math.max(time - clipStart, 0);
      this.#applyPausedState();
    } catch (error) {
      if (seekId === this.#seekCount) this.#onChange(/** @type {Error} */ (error));
    }
  }

  #applyPausedState() {
    // A player that was closed while its clip was loading must not start.
    if (this.isPaused || !this.video.isConnected) this.video.pause();
    else if (this.#clipStart !== null) {
      this.video.play().catch((error) => {
        if (error.name === "NotAllowedError") this.setPaused(true); // any other error is an interruption or `onerror`
      });
    }
  }

  /** @param {boolean} isPaused */
  setPaused(isPaused) {
    this.isPaused = isPaused;
    this.#applyPausedState();
    this.#onChange();
  }
}
