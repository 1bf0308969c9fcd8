// A form in a modal dialog. A refusal appears beside the field that it is about.

import { h } from "./dom.js";

let fields = 0;

/** `control` has a name, which is how the server's refusals refer to it. */
export function field(label, control, hint) {
  control.id = `field-${++fields}`;
  control.setAttribute("aria-describedby", `${control.id}-problem`);
  return h("div.field", null,
    h("label", { for: control.id }, label), control,
    h("p.problem", { id: `${control.id}-problem`, role: "alert" }),
    hint && h("p.hint", null, hint));
}

export function choices(legend, name, options, chosen = options[0][0]) {
  return h("fieldset", null, h("legend", null, legend), options.map(([value, label, hint]) =>
    h("label.choice", null, h("input", { type: "radio", name, value, checked: value === chosen }),
      h("span", null, label, h("span.hint", null, hint)))));
}

function complain(form, error) {
  for (const problem of form.querySelectorAll(".problem")) problem.textContent = "";
  for (const control of form.elements) control.removeAttribute("aria-invalid");
  if (!error) return;
  const control = error.field && form.elements.namedItem(error.field);
  const beside = control?.id && form.querySelector(`#${control.id}-problem`);
  (beside || form.querySelector(".general")).textContent = error.message;
  if (!beside) return;
  control.setAttribute("aria-invalid", "true");
  control.focus();
}

/** `submit` gets the form's values. The dialog stays open if it throws. */
export function openDialog({ title, body, confirm, submit }) {
  const button = h("button.primary", null, confirm);
  const form = h("form", null,
    h("h2", { id: "dialog-title" }, title), body,
    h("p.problem.general", { role: "alert" }),
    h("div.buttons", null, h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"), button));
  const dialog = h("dialog.sheet", { "aria-labelledby": "dialog-title", onclose: () => dialog.remove() }, form);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    complain(form, null);
    button.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(form)));
      dialog.close();
    } catch (error) {
      complain(form, error);
    } finally {
      button.disabled = false;
    }
  });
  document.body.append(dialog);
  dialog.showModal();
  return form;
}
