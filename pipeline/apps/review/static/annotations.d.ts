// The JSON of annotation_requests.py, and the records of the undo stack.

/** A stretch of a video, in seconds. */
interface Interval {
  start: number;
  end: number;
}

/** What a verdict is about: a concept in an entire video, or in its `interval`. */
interface AnnotationTarget {
  id: string;
  concept: string;
  interval?: Interval | null;
}

interface AnnotationOptions {
  interval?: Interval | null;
  /** If set, the server rejects the request when the stored verdict is another. */
  expected?: Verdict;
}

interface StoredAnnotation {
  verdict: Verdict;
  interval: Interval | null;
}

interface AnnotationResponse {
  concept: Concept;
  newAnnotationCount: number;
  /** On the entire video. A right interval makes it right. */
  verdict: Verdict;
  /** The annotations of the pair that the request changed or removed. */
  replaced: StoredAnnotation[];
}

/** An annotation, with those that an undo restores. */
interface AnnotationChange extends AnnotationTarget {
  verdict: Verdict | "skip";
  replaced: StoredAnnotation[];
}

interface UndoEntry {
  /** Selects the function that `registerUndoHandler` registered. */
  kind: string;
  concept: string;
  /** A sentence on the change, such as "Removed the synonym “bow” from archery." */
  description: string;
  /** JSON for that function. */
  data: unknown;
}
