// What surrounds every view: its part of the top bar, the state of the connection, toasts and the dialog.

import { connection } from "./api.js";
import { drawWith, html, redraw, render } from "./ui.js";

const FAULTS = { server: "No server", "sign-in": "Signed out", database: "No database" };

let toasts = [];
let dialog = null;

export function toast(message, kind = "") {
  const added = { message, kind, remove: () => { toasts = toasts.filter((each) => each !== added); redraw(); } };
  toasts.push(added);
  setTimeout(added.remove, kind === "failed" ? 15000 : 5000);
  redraw();
}

/** Show a component that draws a <Dialog>. There is one at a time, however often it is asked for. */
export function openDialog(View, props) {
  dialog ??= { View, props, key: Symbol() };
  redraw();
}

export function closeDialog() {
  document.querySelector("dialog")?.close(); // Unlike removing it, this gives the focus back.
  dialog = null;
  redraw();
}

const Fault = ({ kind, message }) => html`
  <p id="connection" class="banner failed" role="alert">
    <b>${FAULTS[kind]}.</b>
    <span>${message} ${kind === "sign-in" ? "" : "What you see may be out of date. The page keeps trying."}</span>
    ${kind === "sign-in" && html`<a class="button" href=${location.href}>Sign in</a>`}
  </p>`;

/** Draw a view, and keep it up to date. Each part is a component. */
export function mount({ Main, Crumbs = () => null, Tools = () => null }) {
  drawWith(() => {
    render(html`<${Crumbs} />`, document.querySelector(".crumbs"));
    render(html`<${Tools} />`, document.getElementById("tools"));
    render(html`
      ${connection.fault && html`<${Fault} ...${connection.fault} />`}
      <${Main} />
      ${dialog && html`<${dialog.View} key=${dialog.key} ...${dialog.props} />`}
      <div id="toasts" role="status">
        ${toasts.map((each) => html`<p key=${each} class="toast ${each.kind}" onClick=${each.remove}>${each.message}</p>`)}
      </div>`, document.getElementById("view"));
  });
}
