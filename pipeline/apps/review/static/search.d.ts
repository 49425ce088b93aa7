// The JSON that video_search.py and timelines.py produce, and the types of the player.

interface Example {
  /** The search that found it, unless that was a concept's name or a reference to the video. */
  query?: string;
}

interface TitleResults {
  count: number;
  /** If false, there are more than `count` matches. */
  isCountExact: boolean;
  examples: Example[];
  /** Whether the query is an id, a file name, a path or a URL. The report omits this and `hasOperators`. */
  isReference?: boolean;
  /** Whether the query has the word `and`, `or` or `not`. */
  hasOperators?: boolean;
}

interface ContentResults {
  /** From the best video to one page beyond the requested offset. */
  examples: Example[];
  hasMore: boolean;
  /** Whether the search index was used, and not a scan of every video. */
  isIndexed: boolean;
}

interface VideoTimeline {
  /** Empty for a video without features or without times. */
  segments: [start: number, end: number, score: number][];
  concepts: [name: string, score: number][];
  /** null if the scores are those of the query. */
  scoredConcept: string | null;
  /** null if the concept is never a positive. */
  threshold: number | null;
  /** The annotations for the requested concept: of the whole video, and of its intervals, oldest first. */
  verdict: Verdict;
  intervals: AnnotatedInterval[];
}

interface AnnotatedInterval extends Interval {
  verdict: "right" | "wrong";
}

type SliderName = "time" | "start" | "end";
