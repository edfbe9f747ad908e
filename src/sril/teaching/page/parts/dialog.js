// A question that must be answered before a change is made.

import { button, failure, fill, h } from "../dom.js";

export const classInput = (properties = {}) =>
  h("input", { list: "class-names", maxLength: 500, autocomplete: "off", ...properties });

/**
 * `act` gets the text of `field`, if there is one. The dialog stays open until `act` is done,
 * and shows its error if it fails.
 */
export function ask({ title, text, field, verb, danger = false, act }) {
  const problem = h("div.stack");
  const confirm = h(danger ? "button.danger" : "button.primary", {}, verb);
  const cancel = button("", "Cancel", () => dialog.close(), { autofocus: !field });
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    cancel.textContent = "Hide";
    fill(problem, h("progress", { "aria-label": "Working" }));
    try {
      await act(field?.input.value);
      dialog.close();
    } catch (error) {
      fill(problem, failure(error));
      confirm.disabled = false;
      cancel.textContent = "Cancel";
    }
  }
  const dialog = h(
    "dialog",
    { onclose: () => dialog.remove(), "aria-labelledby": "question" },
    h(
      "form.stack",
      { onsubmit },
      h("h2", { id: "question" }, title),
      h("p.quiet", {}, text),
      field && h("label", {}, field.label, field.input),
      problem,
      h("div.actions.end", {}, cancel, confirm),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  field?.input.select();
}

export function askToForget(what, act) {
  ask({
    title: ["Forget ", what, "?"],
    text:
      "This cannot be undone, and it clears the undo history. Copies uploaded through this page " +
      "are deleted. Your own files stay where they are.",
    verb: "Forget for good",
    danger: true,
    act,
  });
}
