// Building elements. Strings only ever become text nodes or attribute values, never markup.

export const byId = (id) => document.getElementById(id);

const present = (children) =>
  children.flat(Infinity).filter((child) => child instanceof Node || (child && child !== true));

function dressed(element, classes, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "class") classes.push(value);
    else if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  if (classes.some(Boolean)) element.setAttribute("class", classes.filter(Boolean).join(" "));
  element.append(...present(children));
  return element;
}

/** h("a.button", {href}, "text"). Falsy children are left out. */
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  return dressed(document.createElement(tag), classes, attributes, children);
}

export function svg(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return dressed(element, classes, attributes, children);
}

/** Replace the children. Focus moves to the new element with the same data-key. */
export function fill(container, ...children) {
  const key = container.contains(document.activeElement) && document.activeElement.dataset.key;
  container.replaceChildren(...present(children));
  if (key) container.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const drawn = new WeakMap();

/** Whether `data` differs from the last call's. A needless redraw would undo a text selection. */
export function isStale(container, data) {
  const before = drawn.get(container);
  drawn.set(container, JSON.stringify(data));
  return before !== drawn.get(container);
}

/** A click that stays on the page. With a modifier, the browser follows the link itself. */
export const inPage = (action) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  action();
};

export const isTyping = (event) =>
  event.target.matches("textarea, select, input:not([type=range])");

/** Move the focus by `step` among the elements that match. */
export function moveFocus(selector, step) {
  const all = [...document.querySelectorAll(selector)];
  const at = all.indexOf(document.activeElement);
  (at < 0 ? all[0] : all[at + step])?.focus();
}

export const pill = (status, text = status) => h("span.pill", { class: status }, text);

export const empty = (title, ...more) => h("div.empty", null, h("h2", null, title), more);

export function toast(message, kind = "") {
  const element = h("p.toast", { class: kind, onclick: () => element.remove() }, message);
  byId("toasts").append(element);
  setTimeout(() => element.remove(), kind === "failed" ? 15000 : 5000);
}
