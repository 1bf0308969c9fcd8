// A form in a modal dialog. A refusal appears beside the field that it is about.

import { closeDialog } from "./frame.js";
import { createContext, html, useContext, useLayoutEffect, useRef, useState } from "./ui.js";

const FormProblem = createContext(null);

/** A labelled control. `name` is how the server's refusals refer to it, and other props go to it. */
export function Field({ label, name, hint, as = "input", control, ...rest }) {
  const error = useContext(FormProblem);
  const [id, problem] = [`field-${name}`, error?.field === name && error.message];
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      <${as} id=${id} name=${name} ref=${control} class=${as === "select" ? "" : "code"} spellcheck=${false} autocomplete="off"
        aria-describedby="${id}-problem" aria-invalid=${problem ? "true" : null} ...${rest} />
      <p class="problem" id="${id}-problem" role="alert">${problem || null}</p>
      ${hint && html`<p class="hint">${hint}</p>`}
    </div>`;
}

export const Choices = ({ legend, name, options, chosen = options[0][0] }) => html`
  <fieldset>
    <legend>${legend}</legend>
    ${options.map(([value, label, hint]) => html`
      <label class="choice">
        <input type="radio" name=${name} value=${value} defaultChecked=${value === chosen} />
        <span>${label}<span class="hint">${hint}</span></span>
      </label>`)}
  </fieldset>`;

/**
 * `submit` gets the form's values, and the dialog closes unless it throws. `cancel` may throw too.
 * `summary` makes, from the values, what stands above the buttons. `focus` names the first field.
 */
export function Dialog({ title, confirm, submit, cancel, summary, focus, isReady = true, waiting = "Working…", children }) {
  const [dialog, form, isBusy] = [useRef(), useRef(), useRef(false)];
  const [[values, setValues], [error, setError], [isSent, setSent]] = [useState({}), useState(null), useState(false)];
  const read = () => Object.fromEntries(new FormData(form.current));
  const control = (name) => name && form.current?.elements.namedItem(name);
  useLayoutEffect(() => {
    dialog.current.showModal();
    control(focus)?.focus();
  }, []);
  useLayoutEffect(() => setValues(read()), [isReady]);
  useLayoutEffect(() => {
    control(error?.field)?.closest?.("details")?.setAttribute("open", "");
    control(error?.field)?.focus?.();
  }, [error]);

  async function closeAfter(action) {
    try {
      await action?.();
      if (dialog.current) closeDialog();
    } catch (error) {
      if (dialog.current?.open === false) dialog.current.showModal(); // A second Escape closes it regardless.
      setError(error);
    }
  }
  async function send(event) {
    event.preventDefault();
    if (isBusy.current || !isReady) return;
    setError(null);
    setSent((isBusy.current = true));
    await closeAfter(() => submit(read()));
    setSent((isBusy.current = false));
  }
  function leave(event) {
    event.preventDefault();
    closeAfter(cancel);
  }
  // The second half of a double click must not press whatever has opened under the pointer.
  const single = (action) => (event) => (event.detail > 1 ? event.preventDefault() : action?.(event));
  const onKeyDown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.current.requestSubmit());
  return html`
    <dialog ref=${dialog} class="sheet" aria-labelledby="dialog-title" onCancel=${leave}>
      <form ref=${form} onSubmit=${send} onKeyDown=${onKeyDown} onInput=${() => setValues(read())}>
        <h2 id="dialog-title">${title}</h2>
        <${FormProblem.Provider} value=${error}>${children}<//>
        ${summary?.(values)}
        <p class="problem general" role="alert">${error && !control(error.field) ? error.message : null}</p>
        <div class="buttons">
          ${isSent && html`<span class="muted" role="status">${waiting}</span>`}
          <button type="button" onClick=${single(leave)}>Cancel</button>
          <button class="primary" disabled=${isSent || !isReady} onClick=${single()}>${confirm}</button>
        </div>
      </form>
    </dialog>`;
}
