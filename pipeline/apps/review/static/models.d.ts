// The JSON that explanations.py, concept_thresholds.py and model_history.py produce.

/** A training video that is similar to the explained one. `rejected` is a subset of its labels or annotations. */
interface Neighbor {
  id: string;
  title: string | null;
  similarity: number;
  labels: string[];
  rejected: string[];
}

interface Explanation {
  model: string;
  concept: string;
  score: number;
  /** The score without annotations. */
  modelScore: number;
  annotation: Verdict;
  /** The values sum to `score`. */
  terms: [name: string, value: number, description: string][];
  /** Sentences on the video's pseudo label, and on what training did with it. */
  labelText: string;
  moment: { start: number; end: number; score: number } | null;
  neighbors: Neighbor[];
  notes: string[];
}

interface SavedThreshold {
  isSaved: boolean;
  /** The expected precision for which the next model's threshold is fitted. */
  target: number | null;
  /** Whether that fit uses a ground truth. */
  isRefitMeasured: boolean;
}

/** A row of `webly history --json`. */
interface HistoryRow {
  model: string;
  created_at: string;
  video_count: number | null;
  metrics: Record<string, number>;
  is_current: boolean;
  changed_settings: Record<string, { from: unknown; to: unknown }>;
  held_back: string | null;
  can_promote: boolean;
}

interface Promotion {
  model: string;
  previous: string | null;
  notes: string[];
}
