import { createEditForm, renderDefinitionFields, renderDefinitionForms } from "./concept-definition.js";
import { createButton, createElement, createNote, getElement, replaceContent } from "./dom.js";
import { formatCount, formatPlural } from "./format.js";
import { getJson } from "./server.js";
import { backend, createConceptLink, formatRoute, requestRefresh, state } from "./state.js";

const EDITOR_PAGE_SIZE = 50;
const GROUP_FILTER_PREFIX = "group:";
/** What the editor shows. It outlives the view, which is rendered again after each edit. */
const editorState = { rowLimit: EDITOR_PAGE_SIZE, selectedNames: new Set(), openName: "" };

getElement("editor-link").hidden = !backend.isOnline;

/**
 * Returns the concepts that have `text` in any field, those with that name or name prefix first.
 * @type {(concepts: ConceptDefinition[], text: string) => ConceptDefinition[]}
 */
const filterDefinitions = (concepts, text) => {
  const query = text.trim().toLowerCase();
  if (query.startsWith(GROUP_FILTER_PREFIX)) {
    return concepts.filter(({ group = "" }) => group === query.slice(GROUP_FILTER_PREFIX.length).trim());
  }
  /** @param {ConceptDefinition} concept */
  const getRank = ({ name }) => (name.toLowerCase().startsWith(query) ? Number(name.length > query.length) : 2);
  const matches = concepts.filter((concept) => Object.values(concept).join("\n").toLowerCase().includes(query));
  return matches.sort((a, b) => getRank(a) - getRank(b));
};

/** @type {(definition: ConceptDefinition, isEditable: boolean, showRows: () => void) => HTMLElement} */
const renderEditorRow = (definition, isEditable, showRows) => {
  const { name } = definition;
  const { selectedNames } = editorState;
  const isOpen = isEditable && editorState.openName === name;
  const checkbox = createElement("input", { type: "checkbox", name: `select ${name}`, ariaLabel: `Select ${name}` });
  checkbox.checked = selectedNames.has(name);
  checkbox.onchange = () => {
    if (!selectedNames.delete(name)) selectedNames.add(name);
    showRows();
  };
  const toggleForms = () => {
    editorState.openName = isOpen ? "" : name;
    showRows();
  };
  const properties = { name: `edit ${name}`, ariaLabel: `Edit ${name}`, ariaExpanded: String(isOpen) };
  return createElement(
    "li",
    {},
    isEditable && checkbox,
    createConceptLink(name),
    renderDefinitionFields(definition, isOpen, false),
    isEditable && createButton("Edit", toggleForms, properties),
    isOpen && createElement("div", { className: "forms" }, renderDefinitionForms(definition)),
  );
};

/** @param {() => void} showRows */
function renderGroupForm(showRows) {
  const { selectedNames } = editorState;
  const clearSelection = () => {
    selectedNames.clear();
    showRows();
  };
  const label = `Group of ${formatPlural(selectedNames.size, "selected concept")}`;
  const extra = createButton("Clear the selection", clearSelection);
  return createEditForm(
    { key: "selection group", label, placeholder: "Empty to ungroup", extra },
    { "Group them": (text) => ({ action: "group", concepts: [...selectedNames], text }) },
    () => selectedNames.clear(),
  );
}

/** @param {string} filterText */
export async function renderConceptEditor(filterText) {
  /** @type {ConceptSource & {concepts: ConceptDefinition[]}} */
  const { concepts, fileName, readOnlyReason } = await getJson("concepts");
  const isEditable = !readOnlyReason;
  const names = new Set(concepts.map(({ name }) => name));
  const listed = state.overview.concepts;
  // Another program has changed the concepts file.
  if (listed.length !== names.size || listed.some(({ name }) => !names.has(name))) requestRefresh();
  editorState.selectedNames = new Set([...editorState.selectedNames].filter((name) => names.has(name)));
  const filter = createElement("input", { type: "search", name: "editor filter", value: filterText });
  filter.placeholder = "Name, phrase or group:NAME";
  const rows = createElement("div", { id: "editor-rows" });

  function showRows() {
    const matches = filterDefinitions(concepts, filter.value);
    const visible = matches.slice(0, editorState.rowLimit);
    const showMore = () => {
      editorState.rowLimit += 4 * EDITOR_PAGE_SIZE;
      showRows();
    };
    const selectVisible = () => {
      for (const { name } of visible) editorState.selectedNames.add(name);
      showRows();
    };
    replaceContent(
      rows,
      createElement(
        "p",
        { className: "row" },
        createElement(
          "span",
          { className: "muted", role: "status" },
          `${formatCount(visible.length)} of ${formatPlural(matches.length, "concept")}`,
        ),
        isEditable && visible.length > 0 && createButton("Select these", selectVisible, { name: "select visible" }),
      ),
      createElement(
        "ul",
        {},
        visible.map((definition) => renderEditorRow(definition, isEditable, showRows)),
      ),
      visible.length < matches.length && createButton("Show more", showMore),
      editorState.selectedNames.size > 0 && createElement("div", { id: "selection" }, renderGroupForm(showRows)),
    );
  }

  /** @param {string} text */
  const setFilter = (text) => {
    editorState.rowLimit = EDITOR_PAGE_SIZE;
    history.replaceState(null, "", formatRoute({ concepts: text }));
  };
  filter.oninput = () => {
    setFilter(filter.value);
    showRows();
  };
  showRows();
  const addForm = createEditForm(
    { key: "new concept", label: "New concept" },
    { "Add the concept": (concept) => ({ action: "add", concept }) },
    (name) => concepts.length >= EDITOR_PAGE_SIZE && setFilter(name),
  );
  return [
    createElement("h2", {}, "Concepts"),
    isEditable
      ? [createNote(`Each edit is previewed, saved in ${fileName}, and used by the next training.`), addForm]
      : createElement("p", { className: "warning" }, readOnlyReason),
    createElement(
      "p",
      { className: "row edit-form" },
      createElement("label", {}, createElement("span", {}, "Filter"), filter),
    ),
    rows,
  ];
}
