import { createElement } from "./dom.js";
import { state } from "./state.js";

/**
 * Returns a list of the job's concepts by name. If `firstLabel` is not empty, an option with the value "" comes first.
 * `onChange` is told whether a pointer made the choice. The focus should then leave, or Y and N would choose again.
 * @type {(selected: string, firstLabel: string, onChange: (concept: string, isPointer: boolean) => void) => HTMLSelectElement}
 */
export const createConceptSelect = (selected, firstLabel, onChange) => {
  const names = state.overview.concepts.map(({ name }) => name).sort(new Intl.Collator().compare);
  const options = names.map((name) => createElement("option", { value: name }, name));
  const firstOption = firstLabel && createElement("option", { value: "" }, firstLabel);
  const select = createElement("select", { className: "concept-select" }, firstOption, options);
  let isPointer = false;
  select.value = selected;
  select.onpointerdown = () => {
    isPointer = true;
  };
  select.onkeydown = (event) => {
    isPointer = false;
    if (event.key.length === 1) event.stopPropagation(); // a letter selects a concept, and is not a shortcut
  };
  select.onchange = () => onChange(select.value, isPointer);
  return select;
};
