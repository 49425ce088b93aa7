import { confirmConceptEdit, PHRASE_NOUNS } from "./concept-edit-dialog.js";
import { createButton, createElement, createNote, showError } from "./dom.js";
import { getJson } from "./server.js";
import { backend, createLink } from "./state.js";

/** The unsaved text of each field, by its name. A view may be rendered again while the user types. */
const conceptDrafts = new Map();
/** The concepts whose forms are open on their pages. */
const editedConcepts = new Set();
let hasPreparedPreviews = false;

function prepareEditPreviews() {
  if (!hasPreparedPreviews) getJson("concepts/prepare").catch(showError);
  hasPreparedPreviews = true;
}

/**
 * Returns a form of one text field. Each action is a button, and Enter runs the first.
 * @param {{key: string, label: string, value?: string, placeholder?: string, extra?: Child}} field
 * @param {Record<string, (text: string) => ConceptEdit>} actions by the label of the button
 * @param {(text: string) => void} [onSaved]
 */
export function createEditForm({ key, label, value = "", placeholder = "", extra }, actions, onSaved) {
  const input = createElement("input", { type: "text", name: key, placeholder, autocomplete: "off" });
  input.value = conceptDrafts.get(key) ?? value;
  input.oninput = () => conceptDrafts.set(key, input.value);
  input.onfocus = prepareEditPreviews;
  const buttons = Object.keys(actions).map((action) => createElement("button", { value: action }, action));
  /** @param {SubmitEvent} event */
  const submitEdit = async (event) => {
    event.preventDefault();
    const action = (event.submitter ?? buttons[0]).getAttribute("value") ?? "";
    if (!(await confirmConceptEdit(actions[action](input.value.trim())))) return;
    conceptDrafts.delete(key);
    onSaved?.(input.value.trim());
    // In a text field, U would be typed and would not undo the edit.
    if (document.activeElement === input) buttons[0].focus();
  };
  const labeledInput = createElement("label", {}, createElement("span", {}, label), input);
  return createElement("form", { className: "row edit-form", onsubmit: submitEdit }, labeledInput, buttons, extra);
}

/** @param {ConceptDefinition} definition */
export function renderDefinitionForms({ name: concept, description, group }) {
  /** @type {(column: PhraseColumn) => (text: string) => ConceptEdit} */
  const addPhrases = (column) => (text) => ({ action: "addPhrases", concept, column, text });
  const keepsSynonym = createElement("input", { type: "checkbox", checked: true });
  const extra = createElement("label", {}, keepsSynonym, " Keep the old name as a synonym");
  return [
    createEditForm(
      { key: `phrases ${concept}`, label: "Phrases", placeholder: "Separated by commas" },
      { "Add as synonyms": addPhrases("synonyms"), "Add as exclusions": addPhrases("exclude") },
    ),
    createEditForm(
      { key: `description ${concept}`, label: "Description", value: description, placeholder: "What it looks like" },
      { "Set the description": (text) => ({ action: "describe", concept, text }) },
    ),
    createEditForm(
      { key: `group ${concept}`, label: "Group", value: group, placeholder: "Its concepts exclude each other" },
      { "Set the group": (text) => ({ action: "group", concepts: [concept], text }) },
    ),
    createEditForm(
      { key: `name ${concept}`, label: "Name", value: concept, extra },
      { Rename: (text) => ({ action: "rename", concept, text, keepsSynonym: keepsSynonym.checked }) },
    ),
    createElement(
      "p",
      {},
      createButton("Remove the concept", () => confirmConceptEdit({ action: "remove", concept }), {
        className: "error",
      }),
    ),
  ];
}

/** @type {(definition: ConceptDefinition, column: PhraseListColumn, isEditable: boolean) => HTMLElement[]} */
const renderPhrases = (definition, column, isEditable) =>
  (definition[column] ?? []).map((text) => {
    const removePhrase = () => confirmConceptEdit({ action: "removePhrase", concept: definition.name, column, text });
    const ariaLabel = `Remove the ${PHRASE_NOUNS[column]} ${text}`;
    const button = isEditable && createButton("×", removePhrase, { ariaLabel, title: ariaLabel });
    return createElement("span", { className: "phrase" }, text, button);
  });

/**
 * Returns a concept's fields as a description list.
 * @type {(definition: ConceptDefinition, isEditable: boolean, showsEmpty: boolean) => HTMLElement}
 */
export const renderDefinitionFields = (definition, isEditable, showsEmpty) => {
  const { description, group } = definition;
  /** @type {[label: string, content: Child[], isAlwaysShown: boolean][]} */
  const fields = [
    ["Synonyms", renderPhrases(definition, "synonyms", isEditable), showsEmpty],
    ["Exclusions", renderPhrases(definition, "exclude", isEditable), showsEmpty],
    ["Description", description ? [description] : [], showsEmpty],
    ["Group", group ? [backend.isOnline ? createLink(group, { concepts: `group:${group}` }) : group] : [], showsEmpty],
    ["Former names", renderPhrases(definition, "former_names", isEditable), false],
  ];
  const items = fields.map(([label, content, isAlwaysShown]) => {
    const value = createElement("dd", {}, content.length ? content : "none");
    return (content.length > 0 || isAlwaysShown) && createElement("div", {}, createElement("dt", {}, label), value);
  });
  return createElement("dl", { className: "definition" }, items);
};

/** @type {(page: ConceptPage, column: PhraseColumn, isEditable: boolean) => Child} */
const renderSuggestedPhrases = ({ name: concept, suggestions }, column, isEditable) => {
  const buttons = (suggestions?.[column] ?? []).map((text) =>
    createButton(text, () => confirmConceptEdit({ action: "addPhrases", concept, column, text }), {
      disabled: !isEditable,
    }),
  );
  return buttons.length > 0 && createElement("p", { className: "row" }, `Suggested ${PHRASE_NOUNS[column]}s:`, buttons);
};

/**
 * Renders a concept's definition and suggested phrases, and in the app the forms that edit it.
 * @param {ConceptPage} page
 */
export async function renderConceptDefinition(page) {
  /** @type {ConceptSource | null} */
  const source = backend.isOnline ? await getJson("concepts/source") : null;
  const isEditable = source !== null && !source.readOnlyReason;
  const details = createElement(
    "details",
    { open: editedConcepts.has(page.name) },
    createElement("summary", {}, "Edit this concept"),
    isEditable
      ? [
          createNote("A synonym makes more titles match. A title that contains an exclusion does not match."),
          renderDefinitionForms(page.definition),
        ]
      : createNote(source?.readOnlyReason),
  );
  details.ontoggle = () => (details.open ? editedConcepts.add(page.name) : editedConcepts.delete(page.name));
  return createElement(
    "section",
    { id: "definition" },
    renderDefinitionFields(page.definition, isEditable, true),
    renderSuggestedPhrases(page, "synonyms", isEditable),
    renderSuggestedPhrases(page, "exclude", isEditable),
    source && details,
  );
}
