// Teach: name classes, give each some photos, and teach them all in one update.

import { post, remove } from "../api.js";
import { button, count, failure, fill, h, heading } from "../dom.js";
import { classInput } from "../parts/dialog.js";
import { dropzone } from "../parts/dropzone.js";
import { thumbnail } from "../parts/thumbnail.js";
import { Uploader } from "../parts/uploader.js";
import { classNamed, spelling, store, update } from "../store.js";

const TILES_SHOWN = 23;

/** A class that is being put together. `photos` maps each key to the server's word on it. */
class Draft {
  photos = new Map();
  input = classInput({ placeholder: "A new class, or one to improve", oninput: summarise });
  #note = h("p.quiet");
  #tiles = h("div.tiles");

  constructor(name = "") {
    this.input.value = name;
    this.element = h(
      "article.card.stack.draft",
      {},
      h("label", {}, "Class name", this.input),
      button(".close", "×", () => this.#discard(), { "aria-label": "Remove this class" }),
      this.#tiles,
      dropzone("Drop photos or a folder here", (photos) => addPhotos(photos, this)),
      this.#note,
    );
    drafts.add(this);
    list.append(this.element);
  }

  get name() {
    return spelling(this.input.value);
  }

  get isBlank() {
    return !this.name && !this.photos.size;
  }

  add(kept) {
    const holder = [...drafts].find((draft) => draft.photos.has(kept.key));
    if (holder === this) return;
    if (holder) throw new Error(`the same photo is already under ${holder.name || "another class"}`);
    this.photos.set(kept.key, kept);
    this.#drawTiles();
  }

  close() {
    drafts.delete(this);
    this.element.remove();
  }

  /** Take up what other tabs and commands have done to these photos. */
  async catchUp() {
    const labels = await post("teach/labels", [...this.photos.keys()]);
    for (const [key, photo] of this.photos) {
      if (key in labels) photo.label = labels[key];
      else this.photos.delete(key);
    }
    this.#drawTiles();
  }

  describe() {
    const { name, photos } = this;
    const known = classNamed(name);
    const moving = [...photos.values()].filter(({ label }) => label !== null && label !== name);
    const isFew = photos.size + (known?.photos ?? 0) < store.catalogue.enough_photos;
    fill(
      this.#note,
      photos.size > 0 && `${count(photos.size, "photo")}. `,
      known && `Adds to a class of ${count(known.photos, "photo")}. `,
      moving.length > 0 && `${count(moving.length, "photo")} will move here from another class. `,
      photos.size > 0 && isFew && `${store.catalogue.enough_photos} or more work better.`,
    );
  }

  #drawTiles() {
    const tile = (key) =>
      h(
        "div.tile",
        {},
        thumbnail(key),
        button(".close", "×", () => this.#drop(key), { "aria-label": "Remove this photo" }),
      );
    const keys = [...this.photos.keys()];
    const hidden = keys.length - TILES_SHOWN;
    const rest = hidden > 0 && h("div.tile.rest", {}, `+${hidden}`);
    fill(this.#tiles, keys.slice(0, TILES_SHOWN).map(tile), rest);
    summarise();
  }

  #drop(key) {
    // A photo that the server had before this draft is somebody's work in Review.
    if (this.photos.get(key).is_new) remove(`teach/photos/${key}`).catch(showFailure);
    this.photos.delete(key);
    this.#drawTiles();
  }

  #discard() {
    for (const key of [...this.photos.keys()]) this.#drop(key);
    this.close();
    show();
  }
}

const drafts = new Set();
const uploader = new Uploader();
const list = h("div.stack");
const problem = h("div.stack");
const submit = button(".primary", "Teach", teach);
const another = button("", "Add another class", () => new Draft().input.focus());
const form = h(
  "fieldset.stack",
  {},
  list,
  uploader.element,
  problem,
  h("div.actions.spread", {}, another, submit),
);
const title = heading(
  "Teach",
  "Name a class and give it photos: ten varied ones are a good start. " +
    "Drop several folders at once, and each becomes a class.",
);

export const element = h("section.stack", {}, title, form);

export function show(name) {
  if (name) {
    draftFor(name);
    history.replaceState(null, "", "#teach");
  }
  if (!drafts.size) new Draft();
  summarise();
}

const showFailure = (error) => fill(problem, failure(error));

function draftFor(name) {
  const all = [...drafts];
  const found = all.find((d) => d.name === spelling(name)) ?? all.find((d) => d.isBlank);
  if (found?.isBlank) found.input.value = name;
  return found ?? new Draft(name);
}

/** A draft with a name takes all that is dropped on it. Otherwise folders name the classes. */
async function addPhotos(photos, target) {
  const byFolder = !target.name && photos.every(({ folder }) => folder !== null);
  const folders = byFolder ? [...new Set(photos.map(({ folder }) => folder))].sort() : [];
  const homes = new Map(folders.map((folder) => [folder, draftFor(folder)]));
  const sending = uploader.send(photos, ({ folder }, kept) => {
    (homes.get(folder) ?? target).add(kept);
  });
  summarise();
  await sending;
  summarise();
}

function summarise() {
  for (const draft of drafts) draft.describe();
  const photos = [...drafts].reduce((sum, draft) => sum + draft.photos.size, 0);
  submit.textContent = photos ? `Teach ${count(photos, "photo")}` : "Teach";
  submit.disabled = !photos || uploader.isBusy;
}

async function teach() {
  const filled = [...drafts].filter((draft) => draft.photos.size);
  const nameless = filled.find((draft) => !draft.name);
  if (nameless) {
    showFailure(new Error("give each class a name"));
    return nameless.input.focus();
  }
  const answers = filled.flatMap(({ name, photos }) =>
    [...photos.values()].map(({ key, label }) => ({ key, label: name, was: label })),
  );
  fill(problem);
  form.disabled = true;
  try {
    await update({ action: "label", answers });
    for (const draft of filled) draft.close();
    uploader.dismiss();
  } catch (error) {
    showFailure(error);
    await Promise.allSettled(filled.map((draft) => draft.catchUp()));
  }
  form.disabled = false;
  show();
}
