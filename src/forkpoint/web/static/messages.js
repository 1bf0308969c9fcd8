// One turn of a conversation.

import { html } from "./ui.js";

const STYLED = ["user", "assistant", "tool", "system"];

/** A tool's result often has no name of its own, but the call that it answers does. */
function speaker(message, siblings) {
  const calls = message.answers && siblings.flatMap((other) => other.message?.tool_calls ?? []);
  return message.name ?? (calls && calls.find((call) => call.id === message.answers)?.name);
}

export function Message({ message, siblings }) {
  const name = speaker(message, siblings);
  const style = STYLED.includes(message.role) ? message.role : "";
  return html`
    <span class="message ${style} ${message.failed ? "failed" : ""}">
      <span class="role">${message.role}${name && html`<span class="code">${name}</span>`}${message.failed && "error"}</span>
      ${message.text && html`<span class="said">${message.text}</span>`}
      ${message.cut && html`<span class="muted">… Open the message for the rest.</span>`}
      ${message.tool_calls.map((call) => html`<span class="call code"><b>${call.name}</b>(${call.arguments})</span>`)}
    </span>`;
}
