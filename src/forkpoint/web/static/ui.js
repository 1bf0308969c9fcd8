// Preact, and the small parts that every view uses. Strings only ever become text, never markup.

import htm from "./vendor/htm.module.js";

// Their modules would need an import map, which is an inline script. view.html loads these builds.
export const { createContext, h, render } = globalThis.preact;
export const { useContext, useLayoutEffect, useMemo, useRef, useState } = globalThis.preactHooks;
// htm reuses the nodes of a static template, and Preact would then skip the components in them.
export const html = htm.bind(function (...node) {
  this[0] = 3;
  return h(...node);
});

let draw = null;
let isDue = false;

/** Call this after changing a model. The whole view is then compared with the page, and patched. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw?.();
  });
}

export function drawWith(action) {
  draw = action;
  redraw();
}

/** A click that stays on the page. With a modifier, the browser follows the link itself. */
export const inPage = (action) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  action();
};

export const isTyping = (event) =>
  event.target.matches("textarea, select, input:not([type=range], [type=radio])");

/** Move the focus by `step` among the elements that match. */
export function moveFocus(selector, step) {
  const all = [...document.querySelectorAll(selector)];
  const at = all.indexOf(document.activeElement);
  (at < 0 ? all[0] : all[at + step])?.focus();
}

/**
 * A ref for a scrolling element, which keeps in view what the first matching selector finds.
 * Once the user has scrolled, it holds still until `turn` changes. If its news `comesLast`,
 * scrolling to the end lets it follow again.
 */
export function useReveal(turn, selectors, { comesLast = false } = {}) {
  const [box, seen] = [useRef(), useRef({}).current];
  useLayoutEffect(() => {
    const element = box.current;
    element.addEventListener("scroll", () => {
      const isAtEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 2;
      if (element.scrollTop !== seen.top) seen.isHeld = !(comesLast && isAtEnd);
      seen.top = element.scrollTop;
    });
  }, []);
  useLayoutEffect(() => {
    const element = box.current;
    if (turn !== seen.turn) Object.assign(seen, { turn, isHeld: false, target: null });
    const target = selectors.reduce((found, selector) => found ?? element.querySelector(selector), null);
    if (target === seen.target || seen.isHeld) return;
    // In a narrow window the notices scroll with the panel, and they matter more than a change.
    if (element.scrollHeight > element.clientHeight || element.scrollWidth > element.clientWidth) {
      target?.scrollIntoView({ block: "nearest", inline: "nearest" });
    }
    Object.assign(seen, { target, top: element.scrollTop });
  });
  return box;
}

export const Pill = ({ status, children = status }) => html`<span class="pill ${status}">${children}</span>`;

export const Empty = ({ title, children }) => html`<div class="empty"><h2>${title}</h2>${children}</div>`;

export const Problem = ({ error }) => html`<p class="problem" role="alert">${error.message}</p>`;

export const Notice = ({ kind = "", title, buttons, children }) => html`
  <div class="notice ${kind}"><header><h3>${title}</h3><div class="buttons">${buttons}</div></header>${children}</div>`;

/** Radio buttons in a row. `options` has pairs of a value and its label. */
export const Segments = ({ name, label, options, chosen, choose, kind = "" }) => html`
  <div class="segments ${kind}" role="radiogroup" aria-label=${label}>
    ${options.map(([value, text]) => html`
      <label><input type="radio" name=${name} value=${value} checked=${value === chosen} onChange=${() => choose(value)} />${text}</label>`)}
  </div>`;

/** A <details> whose contents are made, and so fetched, only once it is open. */
export function Folded({ title, children }) {
  const [isOpen, setOpen] = useState(false);
  return html`<details onToggle=${(event) => setOpen(event.target.open)}><summary>${title}</summary>${isOpen && children}</details>`;
}
