import { createButton, createElement, getElement, raiseMessages } from "./dom.js";

/**
 * Says what has just happened, in a bar that overlays the page, so that nothing moves. `actions` are buttons or links.
 * @type {(text: string, ...actions: Child[]) => void}
 */
export const showNotice = (text, ...actions) => {
  const closeButton = createButton(null, hideNotice, { className: "close", ariaLabel: "Hide this message" });
  const message = createElement("span", { title: text }, text);
  getElement("notice").replaceChildren(createElement("div", {}, message, actions, closeButton));
  raiseMessages();
  // The bar must not cover the button that was just pressed.
  const bar = message.parentElement?.getBoundingClientRect();
  const pressed = document.activeElement?.closest("button")?.getBoundingClientRect();
  if (bar && pressed && pressed.bottom > bar.top && pressed.top < bar.bottom)
    message.parentElement?.classList.add("top");
};

export function hideNotice() {
  getElement("notice").replaceChildren();
}
