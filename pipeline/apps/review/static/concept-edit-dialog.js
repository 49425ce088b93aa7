import { createCardGrid } from "./cards.js";
import { createElement, createNote, openDialog, showError } from "./dom.js";
import { formatCount, formatPlural } from "./format.js";
import { postJson } from "./server.js";
import { formatRoute, getRoute, requestRefresh } from "./state.js";
import { pushUndo, registerUndoHandler, renameUndoConcept } from "./undo.js";

export const PHRASE_NOUNS = { synonyms: "synonym", exclude: "exclusion", former_names: "former name" };
/** @type {Record<string, string>} */
const PAST_TENSES = {
  Add: "Added",
  Remove: "Removed",
  Rename: "Renamed",
  Change: "Changed",
  Move: "Moved",
  Ungroup: "Ungrouped",
};
const DOUBLE_PRESS_MILLISECONDS = 500;
let isLoadingEditPreview = false;

/**
 * Returns an imperative sentence that describes `edit`.
 * @type {(edit: ConceptEdit, preview: ConceptEditPreview) => string}
 */
const describeConceptEdit = (edit, { addedPhrases }) => {
  switch (edit.action) {
    case "add":
      return `Add the concept “${edit.concept}”`;
    case "remove":
      return `Remove the concept “${edit.concept}”`;
    case "rename":
      return `Rename “${edit.concept}” to “${edit.text}”`;
    case "describe":
      return `Change the description of “${edit.concept}”`;
    case "group": {
      const subject = edit.concepts.length === 1 ? `“${edit.concepts[0]}”` : `${edit.concepts.length} concepts`;
      return edit.text ? `Move ${subject} to the group “${edit.text}”` : `Ungroup ${subject}`;
    }
    case "addPhrases": {
      const phrases = new Intl.ListFormat("en").format(addedPhrases.map((phrase) => `“${phrase}”`));
      return `Add the ${PHRASE_NOUNS[edit.column]}${addedPhrases.length > 1 ? "s" : ""} ${phrases} to “${edit.concept}”`;
    }
    case "removePhrase":
      return `Remove the ${PHRASE_NOUNS[edit.column]} “${edit.text}” from “${edit.concept}”`;
  }
};

/** @param {MatchChanges} matches */
function renderMatchChanges({ gained, lost, beforeCount, afterCount, isExact }) {
  const prefix = isExact ? "" : "About ";
  /** @type {(videos: MatchChanges["gained"], id: string, effect: string) => Child} */
  const renderVideos = ({ count, examples }, id, effect) => {
    const heading = createElement("h3", {}, `${prefix}${formatPlural(count, "training video")} would ${effect}`);
    const grid = createCardGrid(examples, "", id);
    return count > 0 && createElement("section", { id }, heading, grid);
  };
  const totals = `Matches: ${formatCount(beforeCount)} → ${formatCount(afterCount)}`;
  const isUnchanged = !gained.count && !lost.count;
  return [
    createNote(
      totals,
      !isExact && ", estimated from a sample",
      isUnchanged && ". No video gains or loses a match",
      ".",
    ),
    renderVideos(gained, "gained-matches", "then match"),
    renderVideos(lost, "lost-matches", "no longer match"),
  ];
}

/**
 * Makes the route and the undo stack refer to `newName`. If that is null, the concept's page is left for the editor.
 * @type {(oldName: string, newName: string | null) => void}
 */
const followConceptName = (oldName, newName) => {
  const route = Object.fromEntries(getRoute());
  if (newName) renameUndoConcept(oldName, newName);
  if (route.concept !== oldName) return;
  history.replaceState(null, "", formatRoute(newName ? { ...route, concept: newName } : { concepts: "" }));
};

/** @type {(edit: ConceptEdit, description: string) => Promise<void>} */
const applyConceptEdit = async (edit, description) => {
  const { editId, name } = await postJson("concepts", edit);
  if (edit.action === "group") {
    pushUndo({ kind: "concepts", concept: edit.concepts.length > 1 ? "" : name, description, data: { editId } });
    return;
  }
  const oldName = edit.action === "add" ? null : edit.concept;
  if (oldName) followConceptName(oldName, name);
  pushUndo({ kind: "concepts", concept: name ?? oldName, description, data: { editId, oldName, name } });
};

registerUndoHandler("concepts", async ({ editId, oldName, name }) => {
  await postJson("concepts/undo", { editId });
  if (name) followConceptName(name, oldName);
  requestRefresh();
});

/**
 * Shows what `edit` would change, and applies it if the user confirms. Resolves to whether it was applied.
 * @param {ConceptEdit} edit
 * @returns {Promise<boolean>}
 */
export async function confirmConceptEdit(edit) {
  if (isLoadingEditPreview || document.querySelector("#concept-edit")) return false;
  isLoadingEditPreview = true;
  showError(null);
  /** @type {ConceptEditPreview | void} */
  const preview = await postJson("concepts/preview", edit).catch(showError);
  isLoadingEditPreview = false;
  if (!preview) return false;

  const description = describeConceptEdit(edit, preview);
  return new Promise((resolve) => {
    const saveEdit = async () => {
      saveButton.disabled = true;
      try {
        await applyConceptEdit(edit, `${description.replace(/^\w+/, (verb) => PAST_TENSES[verb])}.`);
        resolve(true);
        dialog.close();
        setTimeout(requestRefresh); // after the caller has reacted to the result
      } catch (error) {
        showError(error);
        saveButton.disabled = false;
      }
    };
    const saveButton = createElement("button", { type: "button", className: "primary" }, "Save the change");
    // The second of two clicks or key presses, of which the first opened the dialog, must not confirm it.
    saveButton.onclick = ({ detail }) => detail < 2 && saveEdit();
    const heading = createElement("h2", { tabIndex: -1, autofocus: true }, description);
    const openTime = performance.now();
    heading.onkeydown = ({ key, repeat, timeStamp }) => {
      if (key === "Enter" && !repeat && timeStamp - openTime > DOUBLE_PRESS_MILLISECONDS) saveButton.click();
    };
    const effects = preview.effects.map((effect) => createElement("p", {}, effect));
    const dialog = openDialog(heading, effects, preview.matches && renderMatchChanges(preview.matches), saveButton);
    dialog.id = "concept-edit";
    dialog.addEventListener("close", () => resolve(false));
  });
}
