// The JSON that service.py, session.py and report.py produce.

type Verdict = "right" | "wrong" | null;
type PhraseColumn = "synonyms" | "exclude";
type Child = Node | string | number | null | undefined | false | Child[];

interface Example {
  id: string;
  title: string | null;
  isTest: boolean;
  verdict: Verdict;
  score?: number | null;
  start?: number | null;
  end?: number | null;
  /** Why it was selected as a question. */
  why?: string;
  /** Of a random check: identifies the model and the threshold for which it was drawn. */
  drawKey?: string | null;
  /** An index into `ReportData.images`. */
  imageIndex?: number | null;
}

interface ConceptMetrics {
  matchCount?: number;
  keptCount?: number;
  /** The title matches that score 0.5 or more. */
  acceptedMatchCount?: number;
  positiveCount?: number;
  quality?: number;
  ap?: number | null;
}

interface Concept extends ConceptMetrics {
  name: string;
  flag: string | null;
  annotationCount: number;
  isLowQuality?: boolean;
  precision: Precision | null;
  /** Of another model, until the checks of this one are conclusive. */
  earlierPrecision: Precision | null;
  previous: ConceptMetrics | null;
}

type Basis = "truth" | "annotations" | "calibration";

/** Of `labeledCount` videos of `concept`, `videoCount` scored higher for `confusedWith`, their best false concept. */
type Confusion = [concept: string, confusedWith: string, videoCount: number, labeledCount: number];

/** One concept's precision-recall curve, by descending threshold. */
interface ConceptCurve {
  basis: Basis;
  /** The true videos of the basis. */
  positiveCount: number | null;
  points: [threshold: number, precision: number, recall: number, expectedPrecision: number][];
  /** The saved threshold or else 0.5, or null if the concept is never a positive. */
  threshold: number | null;
  confusions: Confusion[];
}

interface EvaluationCharts {
  basis: Basis;
  /** Whether the evaluated videos are test videos. */
  isHeldOut: boolean;
  /** The precision over the concepts. */
  meanCurve: [recall: number, mean: number, lowerQuartile: number, upperQuartile: number][];
  reliability: [score: number, trueFraction: number, pairCount: number][];
  confusions: Confusion[];
}

interface ConceptPage extends Concept {
  curve?: ConceptCurve;
  advice: string[];
  sections: Record<string, Example[]>;
  suggestions?: Record<PhraseColumn, string[]>;
}

interface RetrainingStatus {
  isRunning: boolean;
  message: string;
  error: string | null;
  /** The current model, if the last retraining did not replace it. */
  unchangedModelKey?: string | null;
}

interface Overview {
  name: string;
  outputKey: string;
  modelKey: string;
  /** The model that this one replaced as the current one. */
  previousModelKey: string | null;
  videoCount: number;
  testCount: number;
  hasVideos: boolean;
  concepts: Concept[];
  newAnnotationCount: number;
  isStale: boolean;
  /** The last run's model, if the gate kept the displayed one instead. */
  heldBack: { model: string; reason: string } | null;
  status?: RetrainingStatus;
  metrics: Record<string, number>;
  baselines: { chance?: Record<string, number>; zero_shot?: Record<string, number> };
  curve: Record<string, number>[];
  selectionCurve: Record<string, number>[];
  charts: EvaluationCharts;
  timings: [task: string, seconds: number, count: number, unit: string][];
  failures: [reason: string, videoCount: number][];
  notes: string[];
}

interface ReportData {
  overview: Overview;
  pages: ConceptPage[];
  /** Base64 JPEG. */
  images: string[];
  job: { name: string; directoryKey: string };
  /** The job's `reviewed` file when the report was written. Times are Unix milliseconds. */
  reviewed: {
    rowCount: number;
    verdicts: [id: string, concept: string, verdict: Verdict][];
    times: [id: string, concept: string, time: number][];
  };
}

/** An annotation made in a report. Browsers store it under these field names, so they must not change. */
interface LocalAnnotation {
  id: string;
  concept: string;
  verdict: Verdict;
  time: number;
  /** The saved file's `webly_report` column: the report in which it was made, and the verdict shown there. */
  base: string;
  saved: boolean;
  /** Whether a downloaded file holds this or an earlier annotation of the pair. */
  isInFile: boolean;
}

/** The views' data source: the server, or the data embedded in a report. */
interface Backend {
  isOnline: boolean;
  getOverview(): Promise<Overview>;
  getConceptPage(concept: string): Promise<ConceptPage>;
  findByTitle(text: string, concept: string, offset: number): Promise<TitleResults>;
  /** Resolves to undefined if no server has confirmed the annotation yet. Rejects if the server rejected it. */
  annotateVideo(
    id: string,
    concept: string,
    verdict: Verdict | "skip",
    options?: AnnotationOptions,
  ): Promise<AnnotationResponse | undefined>;
  getStripUrl(example: Example): string | null;
}
