// The tables of the front page.

import { address, threadUrl } from "./address.js";
import { html } from "./ui.js";
import { age, moment } from "./wording.js";

export const Table = ({ headings, isStale, children }) => html`
  <table class="list" aria-busy=${Boolean(isStale)}>
    <thead><tr>${headings.map((text) => html`<th scope="col">${text}</th>`)}</tr></thead>
    <tbody>${children}</tbody>
  </table>`;

/** A click anywhere in it opens the thread, unless it has selected text. */
export function Row({ id, time, children }) {
  function open(event) {
    if (event.target.closest("a") || String(getSelection())) return;
    if (event.ctrlKey || event.metaKey) window.open(threadUrl(id));
    else location.assign(threadUrl(id));
  }
  return html`
    <tr onClick=${open}>
      <td class="id"><a href=${threadUrl(id)}>${id}</a></td>
      ${children}
      <td class="age">${time && html`<time datetime=${time} title=${moment(time)}>${age(time)}</time>`}</td>
    </tr>`;
}

/** The address has the offset under `name`. `labels` are those of the two buttons. */
export function Pager({ name, size, more, labels, children }) {
  const offset = address.number(name);
  const turn = (text, by, disabled) => html`
    <button disabled=${disabled} onClick=${(event) => {
      address.set({ [name]: Math.max(0, offset + by) || "" }, { push: true });
      event.target.closest("section").scrollIntoView();
    }}>${text}</button>`;
  return html`
    <nav class="pager" aria-label="Pages">
      <span class="muted">${children}</span>
      ${(offset > 0 || more) && [turn(labels[0], -size, !offset), turn(labels[1], size, !more)]}
    </nav>`;
}
