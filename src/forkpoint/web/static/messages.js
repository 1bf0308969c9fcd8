// One turn of a conversation.

import { h } from "./dom.js";

const STYLED = ["user", "assistant", "tool", "system"];

/** A tool's result often has no name of its own, but the call that it answers does. */
function speaker(message, siblings) {
  const calls = message.answers && siblings.flatMap((other) => other.message?.tool_calls ?? []);
  return message.name ?? (calls && calls.find((call) => call.id === message.answers)?.name);
}

export function drawMessage({ message }, siblings) {
  const name = speaker(message, siblings);
  const style = STYLED.includes(message.role) ? message.role : "";
  return h("span.message", { class: `${style} ${message.failed ? "failed" : ""}` },
    h("span.role", null, message.role, name && h("span.code", null, name), message.failed && "error"),
    message.text && h("span.said", null, message.text),
    message.cut && h("span.muted", null, "… Open the message for the rest."),
    message.tool_calls.map((call) =>
      h("span.call.code", null, h("b", null, call.name), `(${call.arguments})`)));
}
