import { showError } from "./dom.js";
import { formatTime } from "./format.js";
import { backend } from "./state.js";
import { discardUndo, pushUndo, registerUndoHandler, saveUndoStack } from "./undo.js";

const MAX_QUOTED_TITLE_LENGTH = 40;

const verdictChannel = backend.isOnline ? new BroadcastChannel("webly verdicts") : null;
/** @type {Promise<unknown>} */
let latestAnnotationRequest = Promise.resolve();

/** Resolves when the server has responded to the last annotation, or is found to be unavailable. */
export const waitForAnnotations = () => latestAnnotationRequest;

/** @param {AnnotationTarget} target */
export const getTargetKey = ({ id, concept, interval }) =>
  JSON.stringify([id, concept, interval?.start.toFixed(2), interval?.end.toFixed(2)]);

/** @param {{key: string, verdict: Verdict}} detail */
const dispatchVerdict = (detail) => document.dispatchEvent(new CustomEvent("verdictchange", { detail }));

/**
 * Makes the controls of `target` show `verdict`, in the app's other tabs too.
 * @type {(target: AnnotationTarget, verdict: Verdict) => void}
 */
const announceVerdict = (target, verdict) => {
  const detail = { key: getTargetKey(target), verdict };
  dispatchVerdict(detail);
  verdictChannel?.postMessage(detail);
};

/**
 * Shows `verdict` immediately, and sends it. The result is undefined while the server has not confirmed it.
 * @type {(target: AnnotationTarget, verdict: Verdict | "skip", expected?: Verdict) => Promise<AnnotationResponse | undefined>}
 */
const sendAnnotation = async (target, verdict, expected) => {
  const { id, concept, interval } = target;
  if (verdict !== "skip") announceVerdict(target, verdict);
  try {
    const response = await backend.annotateVideo(id, concept, verdict, { interval, expected });
    for (const replaced of response?.replaced ?? []) {
      const other = { id, concept, interval: replaced.interval };
      if (other.interval && getTargetKey(other) !== getTargetKey(target)) announceVerdict(other, null);
    }
    if (response && interval) announceVerdict({ id, concept }, response.verdict);
    return response;
  } catch (error) {
    const { storedVerdict } = /** @type {{storedVerdict?: Verdict}} */ (error);
    if (storedVerdict !== undefined) announceVerdict(target, storedVerdict);
    throw error;
  }
};

/** @type {(change: AnnotationChange, title: string) => string} */
const describeAnnotationChange = ({ concept, interval, verdict }, title) => {
  const quoted =
    title.length > MAX_QUOTED_TITLE_LENGTH ? `“${title.slice(0, MAX_QUOTED_TITLE_LENGTH)}…”` : `“${title}”`;
  const subject = interval ? `${formatTime(interval.start)}–${formatTime(interval.end)} of ${quoted}` : quoted;
  const action = { right: "Right", wrong: "Wrong", skip: "Skipped", none: "Annotation removed" }[verdict ?? "none"];
  return `${action} for ${concept}: ${subject}`;
};

/**
 * Annotates `target`, whose displayed verdict was `previous`, and pushes the change on the undo stack.
 * `details` are added to the entry's data, for the handler of `kind`.
 * @param {AnnotationTarget} target
 * @param {Verdict | "skip"} verdict
 * @param {{title: string, previous: Verdict, kind?: string, details?: object, actions?: Child}} options
 */
export async function recordAnnotation(target, verdict, { title, previous, kind = "annotation", details, actions }) {
  const replaced = previous ? [{ verdict: previous, interval: target.interval ?? null }] : [];
  /** @type {AnnotationChange} */
  const change = { ...details, ...target, verdict, replaced };
  const entry = { kind, concept: target.concept, description: describeAnnotationChange(change, title), data: change };
  pushUndo(entry, actions);
  const request = sendAnnotation(target, verdict, verdict === null ? previous : undefined).then(
    (response) => {
      change.replaced = response?.replaced ?? replaced;
      saveUndoStack();
    },
    (error) => {
      if (error.storedVerdict === undefined) announceVerdict(target, previous);
      discardUndo(entry);
      showError(error);
    },
  );
  latestAnnotationRequest = request;
  await request;
}

/**
 * Restores the annotations that `change` replaced, unless another tab or program has changed its verdict since.
 * @param {AnnotationChange} change
 */
export async function revertAnnotation(change) {
  await latestAnnotationRequest; // its response may complete `change.replaced`
  const { id, concept, verdict, replaced } = change;
  const original = replaced.find(({ interval }) => getTargetKey({ id, concept, interval }) === getTargetKey(change));
  await sendAnnotation(change, original?.verdict ?? null, verdict === "skip" ? null : verdict);
  for (const other of replaced.filter((annotation) => annotation !== original)) {
    await sendAnnotation({ id, concept, interval: other.interval }, other.verdict);
  }
}

registerUndoHandler("annotation", revertAnnotation);
verdictChannel?.addEventListener("message", ({ data }) => dispatchVerdict(data));
