// One turn of a conversation, from the blocks that the server reads out of any provider's message.

import { html, useState } from "./ui.js";
import { count } from "./wording.js";

const STYLED = ["user", "assistant", "tool", "system"];
const LABELS = { thinking: "thinking", refusal: "refusal", invalid_call: "invalid call", result: "result" };

/** A tool's result often has no name of its own, but the call that it answers does. */
const toolOf = (id, siblings) =>
  id && siblings.flatMap((other) => other.message?.blocks ?? []).find((block) => block.call_id === id && block.name)?.name;

function Block({ block: { kind, name, call_id: id, text, cut, path, note, failed }, siblings, unfold }) {
  const [isWhole, setWhole] = useState(false);
  const isCall = kind === "call" || kind === "invalid_call";
  const title = kind === "result" ? [LABELS.result, toolOf(id, siblings), failed && "error"] : [LABELS[kind], !isCall && name];
  const heading = title.filter(Boolean).join(" · ");
  if (kind === "text" && !text) return null;
  return html`
    <div class="block ${kind === "text" ? "said" : `is-${kind}`} ${isCall ? "call code" : ""} ${failed ? "failed" : ""}">
      ${heading && html`<span class="kind">${heading}</span>`}
      ${isCall ? html`<span><b>${name}</b>${!isWhole && `(${text})`}</span>` : !isWhole && text && html`<span>${text}</span>`}
      ${isWhole && unfold(path)}
      ${note && html`<span class="remark">${note}</span>`}
      ${cut && html`<button class="unfold" aria-expanded=${isWhole} onClick=${() => setWhole(!isWhole)}>${isWhole ? "Show less" : "Show all"}</button>`}
    </div>`;
}

/**
 * `value` is a message's Value, and `siblings` are those around it. `unfold(path)` draws a whole
 * stored value. `Heading` is the element that holds the role, and gets the other props.
 */
export function Message({ value: { message, path }, unfold, siblings = [], Heading = "span", ...heading }) {
  const [isWhole, setWhole] = useState(false);
  const name = message.name ?? toolOf(message.answers, siblings);
  // Anthropic gives tools' results the user's role.
  const isResults = message.blocks[0]?.kind === "result" && !message.blocks.some(({ kind }) => kind === "text");
  const style = isResults ? "tool" : STYLED.includes(message.role) ? message.role : "";
  const isEmpty = message.blocks.every(({ kind, text }) => kind === "text" && !text);
  return html`
    <div class="message ${style} ${message.failed ? "failed" : ""}">
      <${Heading} class="role" ...${heading}>${message.role}${name && html`<span class="code">${name}</span>`}${message.failed && "error"}<//>
      ${message.blocks.map((block) => html`<${Block} key=${block.path} block=${block} siblings=${siblings} unfold=${unfold} />`)}
      ${isEmpty && html`<span class="remark">No content</span>`}
      ${isWhole ? unfold(path)
        : message.more > 0 && html`<button class="unfold" onClick=${() => setWhole(true)}>Show ${count(message.more, "more block")}</button>`}
    </div>`;
}
