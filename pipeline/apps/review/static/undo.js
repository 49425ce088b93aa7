import { createButton, createElement, showError } from "./dom.js";
import { showNotice } from "./notice.js";
import { state } from "./state.js";

const MAX_UNDO_ENTRIES = 500;

/** @type {Map<string, (data: any) => Promise<unknown>>} */
const undoHandlers = new Map();
/** @type {UndoEntry[] | undefined} */
let undoEntries;
let pendingUndo = Promise.resolve();

const getUndoStorageKey = () => `webly undo ${state.overview.outputKey}`;

/** @returns {UndoEntry[]} oldest first */
function getUndoEntries() {
  undoEntries ??= JSON.parse(sessionStorage.getItem(getUndoStorageKey()) ?? "[]");
  return /** @type {UndoEntry[]} */ (undoEntries);
}

/** Stores the stack in sessionStorage, which belongs to this tab and outlasts a reload. */
export function saveUndoStack() {
  sessionStorage.setItem(getUndoStorageKey(), JSON.stringify(getUndoEntries().slice(-MAX_UNDO_ENTRIES)));
}

/**
 * Registers the function that reverts entries of `kind`, given their `data`. Call it at a module's top level.
 * If it throws, its error is shown, and the entry stays on the stack unless the server rejected the request as invalid.
 * @type {(kind: string, revertChange: (data: any) => Promise<unknown>) => void}
 */
export const registerUndoHandler = (kind, revertChange) => {
  undoHandlers.set(kind, revertChange);
};

/** @param {UndoEntry} entry */
export function discardUndo(entry) {
  undoEntries = getUndoEntries().filter((other) => other !== entry);
  saveUndoStack();
}

/** @param {UndoEntry} entry */
async function revertEntry(entry) {
  try {
    await undoHandlers.get(entry.kind)?.(entry.data);
    discardUndo(entry);
    showNotice(`Undone: ${entry.description}`);
  } catch (error) {
    if (error instanceof Error && [400, 409].includes(Number(error.cause))) discardUndo(entry);
    showError(error);
  }
}

/**
 * Reverts the newest entry that `isSelected` accepts, after any undo that is in progress.
 * @type {(isSelected: (entry: UndoEntry) => boolean, emptyText: string) => Promise<void>}
 */
const enqueueUndo = (isSelected, emptyText) => {
  pendingUndo = pendingUndo.then(() => {
    const entry = getUndoEntries().findLast(isSelected);
    return entry ? revertEntry(entry) : showNotice(emptyText);
  });
  return pendingUndo;
};

/**
 * Records a change, and shows its description with an Undo button and any further `actions`.
 * @type {(entry: UndoEntry, ...actions: Child[]) => void}
 */
export const pushUndo = (entry, ...actions) => {
  getUndoEntries().push(entry);
  saveUndoStack();
  const undoEntry = () => enqueueUndo((other) => other === entry, "That change is already undone.");
  showNotice(entry.description, createButton(["Undo", createElement("kbd", {}, "U")], undoEntry), actions);
};

/**
 * Reverts the last change to `concept`, or if that is empty, the last change to any concept.
 * @param {string} concept
 */
export const undoLastChange = (concept) =>
  enqueueUndo(
    (entry) => !concept || entry.concept === concept,
    concept ? `Nothing to undo for ${concept}.` : "Nothing to undo.",
  );

/**
 * Makes the entries of a renamed concept, and the `concept` in their `data`, refer to its new name.
 * @type {(oldName: string, newName: string) => void}
 */
export const renameUndoConcept = (oldName, newName) => {
  const records = /** @type {{concept?: string}[]} */ (getUndoEntries().flatMap((entry) => [entry, entry.data]));
  for (const record of records) {
    if (record?.concept === oldName) record.concept = newName;
  }
  saveUndoStack();
};
