// Two versions of a text as one, with the changed words marked and the rest folded.

import { useGet } from "./api.js";
import { Problem, html, useState } from "./ui.js";
import { count } from "./wording.js";

const TAGS = { same: "span", removed: "del", added: "ins" };

const Unfold = ({ open, children }) => html`<button class="unfold" onClick=${open}>${children}</button>`;

/** A folded stretch, which opens a page at a time. */
function Stretch({ source, start, size }) {
  const [isOpen, setOpen] = useState(false);
  const { data, error } = useGet("value", isOpen ? { ...source, offset: start } : null);
  if (error) return html`<${Problem} error=${error} />`;
  if (!data) return html`<${Unfold} open=${() => setOpen(true)}>… ${count(size, "character")} …<//>`;
  const characters = [...data.text].slice(0, size); // By code point, as the server counts.
  const left = size - characters.length;
  return html`${characters.join("")}${left > 0 && html`<${Stretch} source=${source} start=${start + characters.length} size=${left} />`}`;
}

function Pieces({ a, b, given, from = [0, 0] }) {
  const [isContinued, setContinued] = useState(false);
  const side = (name, { place, section, path }, offset) =>
    ({ [name]: place, [`${name}_section`]: section, [`${name}_path`]: path, [`${name}_offset`]: offset });
  const { data = given, error } = useGet("words", given ? null : { ...side("a", a, from[0]), ...side("b", b, from[1]) });
  if (error) return html`<${Problem} error=${error} />`;
  if (!data) return html`<span class="muted">Comparing…</span>`;
  return html`
    ${data.pieces.map(({ kind, start, size, text }) => html`
      <${TAGS[kind]}>${text ?? html`<${Stretch} source=${kind === "removed" ? a : b} start=${start} size=${size} />`}<//>`)}
    ${data.rest && (isContinued ? html`<${Pieces} a=${a} b=${b} from=${data.rest} />`
      : html`<${Unfold} open=${() => setContinued(true)}>… more changes<//>`)}`;
}

/** `a` and `b` are each {place, section, path} of a stored text. `words` saves the first request. */
export const WordDiff = ({ a, b, words }) =>
  html`<div class="words"><${Pieces} key=${JSON.stringify([a, b])} a=${a} b=${b} given=${words} /></div>`;
