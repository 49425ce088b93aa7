// The JSON of concept_editor.py.

/** A concept's row in the concepts file. Empty fields are omitted. */
interface ConceptDefinition {
  name: string;
  synonyms?: string[];
  exclude?: string[];
  description?: string;
  group?: string;
  former_names?: string[];
}

interface ConceptPage {
  definition: ConceptDefinition;
}

interface ConceptSource {
  fileName: string | null;
  /** Why the concepts cannot be edited, or null if they can. */
  readOnlyReason: string | null;
}

type PhraseListColumn = PhraseColumn | "former_names";

type ConceptEdit =
  | { action: "add" | "remove"; concept: string }
  | { action: "rename"; concept: string; text: string; keepsSynonym: boolean }
  | { action: "describe"; concept: string; text: string }
  | { action: "group"; concepts: string[]; text: string }
  | { action: "addPhrases" | "removePhrase"; concept: string; column: PhraseListColumn; text: string };

/** The training videos that gain or lose the concept's pseudo label. */
interface MatchChanges {
  gained: { count: number; examples: Example[] };
  lost: { count: number; examples: Example[] };
  beforeCount: number;
  afterCount: number;
  /** False if the counts are estimated from a sample of the corpus. */
  isExact: boolean;
}

interface ConceptEditPreview {
  effects: string[];
  matches: MatchChanges | null;
  /** The phrases that are new in the edit's column. */
  addedPhrases: string[];
}
