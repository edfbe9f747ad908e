// Sends photos to be kept, and shows how far it is and which were refused.

import { forEachInTurn, sendPhoto } from "../api.js";
import { button, count, fill, h, named } from "../dom.js";

const REFUSALS_SHOWN = 8;

export class Uploader {
  element = h("div.stack");
  #total = 0;
  #done = 0;
  #refused = [];

  get isBusy() {
    return this.#done < this.#total;
  }

  /** `onKept(photo, {key, label, is_new})` may throw, to have the photo listed as refused. */
  async send(photos, onKept = () => {}) {
    if (!this.isBusy) this.#total = this.#done = 0;
    this.#total += photos.length;
    this.#draw();
    await forEachInTurn(photos, async (photo) => {
      try {
        onKept(photo, await sendPhoto("teach/photos", photo.file));
      } catch (error) {
        this.#refused.push(h("li", {}, named(photo.file.name), `: ${error.message}`));
      }
      this.#done += 1;
      this.#draw();
    });
  }

  dismiss() {
    this.#refused = [];
    this.#draw();
  }

  #draw() {
    const refused = this.#refused;
    fill(
      this.element,
      this.isBusy &&
        h(
          "label.quiet",
          {},
          `Adding photo ${this.#done + 1} of ${this.#total}`,
          h("progress", { max: this.#total, value: this.#done }),
        ),
      refused.length > 0 &&
        h(
          "div.notice.bad",
          { role: "alert" },
          h("strong", {}, `${count(refused.length, "file")} could not be added`),
          h("ul", {}, refused.slice(0, REFUSALS_SHOWN), refused[REFUSALS_SHOWN] && h("li", {}, "…")),
          button(".link", "Dismiss", () => this.dismiss()),
        ),
    );
  }
}
