import { createCardGrid } from "./cards.js";
import { confirmConceptEdit } from "./concept-edit-dialog.js";
import { createConceptSelect } from "./concept-select.js";
import { createButton, createElement, createNote, getElement, replaceContent, showError } from "./dom.js";
import { formatPlural } from "./format.js";
import { getJson } from "./server.js";
import { backend, createConceptLink, formatRoute, getRoute, state } from "./state.js";

const CONTENT_PAGE_SIZE = 24;
const MAX_UNSKIPPED_TITLES = 6; // more push the results by content off the screen

/** @typedef {{examples: Example[], hasMore: boolean}} ResultPage */

/** Makes the search field start a search, and show the query of the current URL. */
export function bindSearchForm() {
  const input = getElement("query");
  const showQuery = () => {
    input.value = getRoute().get("find") ?? "";
  };
  input.placeholder = backend.isOnline ? "Search by content, title, file name or URL" : "Search by title or file name";
  getElement("search-form").onsubmit = (event) => {
    event.preventDefault();
    const text = input.value.trim();
    if (text) location.hash = formatRoute({ find: text });
  };
  window.addEventListener("hashchange", showQuery);
  showQuery();
}

/**
 * Returns the concept whose name is `text`, ignoring case, spacing and Unicode variants, or else "".
 * @param {string} text
 */
function findNamedConcept(text) {
  /** @param {string} name */
  const normalizeName = (name) =>
    name.normalize("NFKC").toLowerCase().replaceAll("’", "'").trim().split(/\s+/).join(" ");
  const normalizedText = normalizeName(text);
  return state.overview.concepts.find(({ name }) => normalizeName(name) === normalizedText)?.name ?? "";
}

/** Returns the concept that the search page's buttons annotate: the user's choice, or else the one that is named. */
export const getSearchConcept = () => getRoute().get("annotate") ?? findNamedConcept(getRoute().get("find") ?? "");

/**
 * Returns the cards of `firstPage`, and a button that appends those of `fetchPage`. No card is moved or repeated.
 * @param {ResultPage} firstPage
 * @param {(shownIds: Set<string>) => Promise<ResultPage>} fetchPage
 * @param {(examples: Example[]) => HTMLElement} createGrid
 */
function createPagedResults(firstPage, fetchPage, createGrid) {
  const shownIds = new Set(firstPage.examples.map(({ id }) => id));
  const grid = createGrid(firstPage.examples);
  async function appendPage() {
    const { examples, hasMore } = await fetchPage(shownIds);
    const newExamples = examples.filter(({ id }) => !shownIds.has(id));
    for (const { id } of newExamples) shownIds.add(id);
    const cards = [...createGrid(newExamples).children];
    const hasFocus = document.activeElement === button;
    grid.append(...cards);
    if (hasFocus) cards[0]?.querySelector("button")?.focus({ preventScroll: true });
    if (!hasMore) button.remove();
  }
  const button = createButton("Show more", () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    appendPage()
      .catch(showError)
      .finally(() => button.removeAttribute("aria-busy"));
  });
  return [grid, firstPage.hasMore && button];
}

/** @type {(examples: Example[], query: string, concept: string, section: string) => HTMLElement} */
const createResultGrid = (examples, query, concept, section) =>
  createCardGrid(
    examples.map((example) => ({ ...example, query })),
    concept,
    section,
  );

/** @type {(results: TitleResults, text: string, query: string, concept: string) => HTMLElement} */
const renderTitleResults = ({ count, isCountExact, examples }, text, query, concept) => {
  let offset = examples.length;
  async function fetchPage() {
    const results = await backend.findByTitle(text, concept, offset);
    offset += results.examples.length;
    return { examples: results.examples, hasMore: offset < results.count };
  }
  const subject = `${isCountExact ? "" : "Over "}${formatPlural(count, "video")}${backend.isOnline ? "" : " in this report"}`;
  return createElement(
    "section",
    { id: "titles" },
    createElement("h3", {}, `${subject} with a matching title, id or file name`),
    createPagedResults({ examples, hasMore: offset < count }, fetchPage, (page) =>
      createResultGrid(page, query, concept, "titles"),
    ),
  );
};

/** @type {(text: string, query: string, concept: string) => HTMLElement} */
const renderContentResults = (text, query, concept) => {
  const heading = createElement("h3", {}, "Results by content");
  const results = createElement("div", {}, createNote("Searching. The first search loads the model."));
  /** @param {Set<string>} shownIds */
  async function fetchPage(shownIds) {
    /** @type {ContentResults} */
    const { examples, hasMore, isIndexed } = await getJson("search", { text, concept, offset: shownIds.size });
    const method = isIndexed ? "best first, from the search index" : "best first";
    replaceContent(heading, "Results by content ", createElement("span", { className: "muted" }, method));
    const newExamples = examples.filter(({ id }) => !shownIds.has(id));
    return {
      examples: newExamples.slice(0, CONTENT_PAGE_SIZE),
      hasMore: hasMore || newExamples.length > CONTENT_PAGE_SIZE,
    };
  }
  /** @param {Example[]} examples */
  const createGrid = (examples) => createResultGrid(examples, query, concept, "content");
  fetchPage(new Set()).then(
    (firstPage) => replaceContent(results, createPagedResults(firstPage, fetchPage, createGrid)),
    (error) => replaceContent(results, createNote(error.message)),
  );
  return createElement("section", { id: "content", tabIndex: -1 }, heading, results);
};

/** @param {HTMLElement} section */
function createSkipButton(section) {
  const showSection = () => {
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
  return createButton("Skip to the results by content", showSection);
}

/** @param {string} concept */
async function addSearchedConcept(concept) {
  if (await confirmConceptEdit({ action: "add", concept }))
    history.replaceState(null, "", formatRoute({ find: concept }));
}

/** @type {(text: string) => Promise<Child>} */
export const renderSearchView = async (text) => {
  const namedConcept = findNamedConcept(text);
  const results = createElement("div", { id: "results", tabIndex: -1 });
  let latestRequestId = 0;

  /** @param {string} concept */
  async function showResults(concept) {
    const requestId = ++latestRequestId;
    results.inert = true; // its buttons are for the previous concept
    const titleResults = await backend.findByTitle(text, concept, 0);
    const isReference = titleResults.isReference && !namedConcept;
    // The player plots the score of `query`, or of `concept` if that is empty.
    const query = isReference || (namedConcept && namedConcept === concept) ? "" : text;
    if (requestId === latestRequestId) {
      const contentResults = backend.isOnline && !isReference && renderContentResults(text, query, concept);
      const skipButton =
        contentResults && titleResults.count > MAX_UNSKIPPED_TITLES && createSkipButton(contentResults);
      replaceContent(results, skipButton, renderTitleResults(titleResults, text, query, concept), contentResults);
      results.inert = false;
    }
    return titleResults;
  }

  const { isReference, hasOperators } = await showResults(getSearchConcept());
  const select = createConceptSelect(getSearchConcept(), "Choose a concept…", (annotate, isPointer) => {
    history.replaceState(null, "", formatRoute({ find: text, annotate }));
    showResults(annotate).then(() => isPointer && results.focus({ preventScroll: true }), showError);
  });
  const canAddConcept = backend.isOnline && !namedConcept && !isReference && !hasOperators;
  return [
    createElement("h2", {}, `“${text}”`),
    namedConcept && createElement("p", { id: "named-concept" }, "Open the concept ", createConceptLink(namedConcept)),
    createElement(
      "p",
      { className: "row" },
      createElement("label", {}, "Annotate these results for ", select),
      canAddConcept && createButton("Make it a new concept", () => addSearchedConcept(text).catch(showError)),
    ),
    results,
  ];
};
