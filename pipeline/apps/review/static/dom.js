/**
 * Strings among `children` become text nodes, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...flattenChildren(children));
  return element;
}

/** @type {(child: Child) => (Node | string)[]} */
const flattenChildren = (child) => {
  if (Array.isArray(child)) return child.flatMap(flattenChildren);
  if (child instanceof Node) return [child];
  return child || child === 0 ? [String(child)] : [];
};

/** @type {(tag: string, attributes: Record<string, string | number>, text?: string) => SVGElement} */
export const createSvg = (tag, attributes, text = "") => {
  const element = /** @type {SVGElement} */ (document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.textContent = text;
  return element;
};

/** @param {string} id */
export const getElement = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @type {(label: Child, onclick: () => void, properties?: Partial<HTMLButtonElement>) => HTMLButtonElement} */
export const createButton = (label, onclick, properties = {}) =>
  createElement("button", { type: "button", onclick, ...properties }, label);

/** @param {Child[]} children */
export const createNote = (...children) => createElement("p", { className: "muted" }, children);

/** @param {Child[][]} rows */
export function createTable(rows) {
  /** @param {Child} cell */
  const createCell = (cell) => createElement("td", {}, cell);
  return createElement("table", {}, ...rows.map((row) => createElement("tr", {}, row.map(createCell))));
}

const messageContainer = getElement("messages");

/** Moves the error and the notice into the topmost dialog, if one is open, since it makes all else inert. */
export function raiseMessages() {
  const parent = [...document.querySelectorAll("dialog[open]")].at(-1) ?? document.body;
  if (messageContainer.parentNode !== parent) parent.append(messageContainer);
}

/** @param {unknown} error null hides the current error */
export function showError(error) {
  raiseMessages();
  const text = error instanceof Error ? error.message : String(error);
  const closeButton = createButton(null, () => showError(null), { className: "close", ariaLabel: "Hide this error" });
  getElement("error").hidden = error === null;
  if (getElement("error").textContent !== text) getElement("error").replaceChildren(text, closeButton);
}

/**
 * Returns the pressed key in lower case, or "" if it was typed into a field, repeated, or pressed with a modifier.
 * @param {KeyboardEvent} event
 */
export function getShortcutKey(event) {
  const fields = "input:not([type=range], [type=checkbox], [type=radio]), select, textarea";
  const isTyping = event.target instanceof Element && event.target.matches(fields);
  return isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey ? "" : event.key.toLowerCase();
}

/**
 * Replaces the children of `parent`. The focus moves to the control with the same name, or else the same index.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function replaceContent(parent, ...children) {
  const listControls = () => [...parent.querySelectorAll("button, a, input")];
  const focusIndex = document.activeElement ? listControls().indexOf(document.activeElement) : -1;
  const name = document.activeElement?.getAttribute("name");
  parent.replaceChildren(...flattenChildren(children));
  const controls = listControls();
  const target = (name && controls.find((control) => control.getAttribute("name") === name)) || controls[focusIndex];
  if (focusIndex >= 0 && target instanceof HTMLElement) target.focus();
}

/** @param {Child[]} children */
export function openDialog(...children) {
  const removeDialog = () => {
    raiseMessages();
    dialog.remove();
  };
  const dialog = createElement("dialog", { onclose: removeDialog }, children);
  dialog.append(createButton("Close", () => dialog.close()));
  document.body.append(dialog);
  dialog.showModal();
  window.addEventListener("hashchange", () => dialog.close(), { once: true });
  return dialog;
}
