// The one way in which the page changes a thread: say what will happen, send it, and report the end.

import { isWritable, post, useLoaded } from "./api.js";
import { Dialog } from "./dialog.js";
import { openDialog, toast } from "./frame.js";
import { thread } from "./model.js";
import { html, useLayoutEffect, useRef } from "./ui.js";

/**
 * A function that opens the dialog `View`. That gets the checkpoint as it was shown at that moment,
 * so a live run cannot change what the user confirms. Without the app, it explains how to get one.
 */
export const action = (View) => (props) => {
  if (!isWritable) return document.getElementById("read-only").showPopover();
  const { snapshot, branch } = thread.shown;
  const at = { snapshot, branch, place: thread.place(snapshot.place), version: thread.state.version };
  openDialog(View, { at, ...(props instanceof Event ? {} : props) });
};

/** What the server knows about a run from a place. */
export const usePlan = (place, resumes = false) =>
  useLoaded([place], () => post("preflight", { place, thread: thread.id, resumes }));

const newTicket = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * A `Dialog` that posts `body(values)` to `route`, and then follows the branch that was acted on, or calls `then`.
 * It cannot be confirmed until `plan`, a result of `useLoaded`, has arrived.
 */
export function ActionDialog({ at, route, body, plan, then, children, ...rest }) {
  // A ticket lasts until the server has refused it, so sending again after a lost reply acts once.
  const sent = useRef({ ticket: null, isUnsure: false }).current;
  useLayoutEffect(() => {
    const abandon = () => sent.ticket && post("cancel", { ticket: sent.ticket }, { keepalive: true }).catch(() => {});
    addEventListener("pagehide", abandon);
    return () => removeEventListener("pagehide", abandon);
  }, []);

  async function submit(values) {
    const fields = body(values); // It may refuse them, and then there is nothing to cancel.
    const ticket = (sent.ticket ??= newTicket());
    thread.expect(ticket);
    const request = { place: at.place, thread: thread.id, version: at.version, ticket, ...fields };
    const run = await post(route, request, { waits: true }).catch((error) => {
      if (error.status) sent.ticket = null;
      else error.message += " It is not known whether this has started. Sending it again is safe.";
      throw error;
    });
    thread.poll().then(then ?? (() => thread.go(run.branch ?? at.branch)));
  }

  async function cancel() {
    if (!sent.ticket || sent.isUnsure) return;
    const { cancelled } = await post("cancel", { ticket: sent.ticket }).catch((error) => {
      sent.isUnsure = true;
      throw new Error(`This could not be cancelled, and may still run. ${error.message}`);
    });
    toast(cancelled ? "Cancelled. Nothing has run." : "Too late to cancel: it has already started.", cancelled ? "" : "failed");
  }

  return html`
    <${Dialog} ...${rest} submit=${submit} cancel=${cancel} isReady=${Boolean(plan.data)}
      waiting=${thread.isRunning ? "Waiting for the thread…" : "Starting…"}>
      ${children}
      ${plan.error && html`<p class="problem" role="alert">${plan.error.message}</p>`}
    <//>`;
}
