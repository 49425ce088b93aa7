import { createElement } from "./dom.js";
import { showNotice } from "./notice.js";
import { createTitleFilter } from "./title-filter.js";

/** @type {ReportData | null} */
export const report = JSON.parse(document.getElementById("data")?.textContent ?? "null");

// The browser stores each annotation until a report shows that the job has merged it.
const storagePrefix = `webly annotation ${JSON.stringify([report?.job.directoryKey, report?.job.name])} `;

/** @type {(id: string, concept: string) => string} */
const getStorageKey = (id, concept) => storagePrefix + JSON.stringify([id, concept]);

/** @type {(prefix: string) => string[]} */
const listStorageKeys = (prefix) => Object.keys(localStorage).filter((key) => key.startsWith(prefix));

/** @returns {LocalAnnotation[]} oldest first */
export const listLocalAnnotations = () =>
  listStorageKeys(storagePrefix)
    .map((key) => JSON.parse(localStorage.getItem(key) ?? ""))
    .sort((a, b) => a.time - b.time);

/** @param {LocalAnnotation} annotation */
const storeAnnotation = (annotation) =>
  localStorage.setItem(getStorageKey(annotation.id, annotation.concept), JSON.stringify(annotation));

/**
 * Migrates the unsaved annotations of earlier releases' reports. They have no time, so they count as the oldest.
 * @param {string} outputKey
 */
function migrateUntimedAnnotations(outputKey) {
  for (const key of listStorageKeys(`webly mark ${outputKey} `)) {
    const { id, concept, verdict, saved } = JSON.parse(localStorage.getItem(key) ?? "");
    if (!saved && !localStorage.getItem(getStorageKey(id, concept))) {
      storeAnnotation({ id, concept, verdict, time: 0, base: "", saved, isInFile: false });
    }
    localStorage.removeItem(key);
  }
}

/** @param {ConceptPage} page */
const listExamples = (page) => Object.values(page.sections).flat();

/** @type {(example: Example, concept: string) => Example} */
const applyLocalAnnotation = (example, concept) => {
  const stored = localStorage.getItem(getStorageKey(example.id, concept));
  if (!stored) return example;
  const { verdict } = JSON.parse(stored);
  if (verdict) return { ...example, verdict, score: verdict === "right" ? 1 : 0 };
  // The report does not hold the model's score of a pair that was annotated when it was written.
  return { ...example, verdict, score: example.verdict ? null : example.score };
};

/** @param {Example[]} examples */
const deduplicateExamples = (examples) => [...new Map(examples.map((example) => [example.id, example])).values()];

/** Downloads this browser's annotations as a CSV file, which the next command merges into `reviewed`. */
export function downloadAnnotations() {
  if (!report) return;
  // A leading apostrophe keeps a spreadsheet from evaluating a cell as a formula. webly's reader removes it.
  const formula = /^('*(?:[=@\t\r]|[+-][\p{L}\p{N}_-]*[^\p{L}\p{N}_-]))/u;
  /** @param {string} text */
  const quoteCell = (text) => `"${text.replace(formula, "'$1").replaceAll('"', '""')}"`;
  const annotations = listLocalAnnotations();
  const rows = annotations.map(({ id, concept, verdict, time, base }) =>
    [id, concept, verdict ?? "unjudged", new Date(time).toISOString(), report.job.name, base].map(quoteCell).join(","),
  );
  const header = "id,concept,verdict,annotated_at,webly_job,webly_report";
  const file = new Blob([`\ufeff${[header, ...rows].join("\n")}\n`], { type: "text/csv" });
  const stem = `${report.overview.name}-${report.job.name.replace(/\.ya?ml/, "")}`.replace(/[^\p{L}\p{N}_-]+/gu, "-");
  const fileName = `${stem}-annotations-${new Date().toISOString().replace(/[-:]|\.\d+/g, "")}.csv`;
  createElement("a", { href: URL.createObjectURL(file), download: fileName }).click();
  for (const annotation of annotations) storeAnnotation({ ...annotation, saved: true, isInFile: true });
  showNotice(`Move ${fileName} beside the job file, and run the job.`);
}

/** @type {(data: ReportData) => Backend} */
export const createOfflineBackend = ({ overview, pages, images, job, reviewed }) => {
  const verdicts = new Map(reviewed.verdicts.map(([id, concept, verdict]) => [getStorageKey(id, concept), verdict]));
  const mergeTimes = new Map(reviewed.times.map(([id, concept, time]) => [getStorageKey(id, concept), time]));
  /** @type {(id: string, concept: string) => Verdict} */
  const getReportVerdict = (id, concept) => verdicts.get(getStorageKey(id, concept)) ?? null;
  migrateUntimedAnnotations(overview.outputKey);
  for (const { id, concept, time } of listLocalAnnotations()) {
    const key = getStorageKey(id, concept);
    if (Math.round(mergeTimes.get(key) ?? -1) >= time) localStorage.removeItem(key);
  }
  return {
    isOnline: false,
    getOverview: async () => overview,
    async getConceptPage(concept) {
      const page = pages.find(({ name }) => name === concept);
      if (!page) throw new Error(`The job has no concept '${concept}'.`);
      /** @type {ConceptPage["sections"]} */
      const sections = {};
      for (const [name, examples] of Object.entries(page.sections)) {
        sections[name] = examples.map((example) => applyLocalAnnotation(example, concept));
      }
      const annotated = listExamples({ ...page, sections }).filter(({ verdict }) => verdict);
      sections.annotated = deduplicateExamples([...sections.annotated, ...annotated]);
      return { ...page, sections };
    },
    async findByTitle(text, concept, offset) {
      const matches = deduplicateExamples(pages.flatMap(listExamples).filter(createTitleFilter(text)));
      const examples = matches
        .slice(offset, offset + 24)
        .map((example) => ({ ...example, score: null, verdict: getReportVerdict(example.id, concept) }))
        .map((example) => applyLocalAnnotation(example, concept));
      return { count: matches.length, isCountExact: true, examples };
    },
    async annotateVideo(id, concept, verdict) {
      const key = getStorageKey(id, concept);
      const { isInFile = false } = JSON.parse(localStorage.getItem(key) ?? "{}");
      const reportVerdict = getReportVerdict(id, concept);
      const base = [job.directoryKey, overview.modelKey, reviewed.rowCount, reportVerdict ?? "unjudged"].join(":");
      if (verdict === "skip" || (verdict === reportVerdict && !isInFile)) localStorage.removeItem(key);
      else storeAnnotation({ id, concept, verdict, time: Date.now(), base, saved: false, isInFile });
      document.dispatchEvent(new CustomEvent("annotated"));
      return undefined;
    },
    getStripUrl: ({ imageIndex }) => (imageIndex == null ? null : `data:image/jpeg;base64,${images[imageIndex]}`),
  };
};
