// Every action goes through this dialog: it says what will happen, and asks why.

/** @import { Child } from "./dom.js" */
import { asApiError, post } from "./api.js";
import { formValues, h } from "./dom.js";
import { sentence } from "./format.js";
import { notice } from "./widgets.js";

const NAME_KEY = "rescind-name";

/**
 * @typedef {object} Action
 * @property {string} title
 * @property {Child} preview
 * @property {string} verb
 * @property {boolean} [destructive]
 * @property {string} path
 * @property {object} [body] Sent beside the reason.
 * @property {() => void} after Runs when the dialog closes, whether or not anything was done.
 */

/** @param {Action} action */
export function confirmAction({ title, preview, verb, destructive, path, body, after }) {
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-label": title }));
  const problem = h("div");
  const submit = h(`button.${destructive ? "danger" : "primary"}`, { type: "submit" }, verb);

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    const { reason, by = "" } = formValues(event);
    localStorage.setItem(NAME_KEY, by);
    submit.toggleAttribute("disabled", true);
    problem.replaceChildren(notice("info", "Working…"));
    try {
      await post(path, { ...body, reason, by });
      dialog.close();
    } catch (thrown) {
      problem.replaceChildren(notice("bad", "Not finished", h("p", {}, sentence(asApiError(thrown).message))));
      submit.toggleAttribute("disabled", false);
    }
  }

  const reason = h("input", { name: "reason", required: true, maxlength: 1000, autofocus: true, autocomplete: "off" });
  const by = h("input", { name: "by", maxlength: 100, value: localStorage.getItem(NAME_KEY) });
  dialog.append(
    h(
      "form",
      { onsubmit },
      h("h2", {}, title),
      h("div.preview", {}, preview),
      h(
        "div.fields",
        {},
        h("label", {}, h("span", {}, "Reason, for the audit trail"), reason),
        h("label", {}, h("span", {}, "Your name (optional)"), by),
      ),
      problem,
      h("footer", {}, h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"), submit),
    ),
  );
  dialog.onclose = () => {
    dialog.remove();
    after();
  };
  document.body.append(dialog);
  dialog.showModal();
}
