// One class: its photos, and renaming, merging, splitting and forgetting.

import { get } from "../api.js";
import { button, count, emptyState, failure, fill, h, heading, named, paged } from "../dom.js";
import { ask, askToForget, classInput } from "../parts/dialog.js";
import { addressOfClass, confusion, healthBar } from "../parts/health.js";
import { thumbnail } from "../parts/thumbnail.js";
import { classNamed, spelling, store, update } from "../store.js";

const PAGE = 48;

export const element = h("section.stack");

export function show(name) {
  const shown = classNamed(name);
  const back = h("a", { href: "#classes" }, "← All classes");
  if (!shown) {
    const why = "It may have been renamed, merged or forgotten.";
    return fill(element, back, emptyState(["There is no class ", named(name)], why));
  }
  const summary = heading(named(name), [count(shown.photos, "photo"), confusion(shown)]);
  fill(
    element,
    back,
    h("div.summary", {}, summary, healthBar(shown)),
    h(
      "div.actions",
      {},
      h("a.button.primary", { href: addressOfClass("teach", name) }, "Add photos"),
      button("", "Rename", () => rename(name)),
      store.catalogue.classes.length > 1 && button("", "Merge", () => merge(shown)),
      button(".risky.last", "Forget class", () => forget(shown)),
    ),
    gallery(name),
  );
}

function rename(old) {
  ask({
    title: ["Rename ", named(old)],
    text: "Predictions give the new name from then on.",
    field: { label: "New name", input: h("input", { value: old, required: true, maxLength: 500 }) },
    verb: "Rename",
    async act(name) {
      await update({ action: "rename", old, new: name });
      location.replace(addressOfClass("classes", spelling(name)));
    },
  });
}

function merge({ name, confused_with }) {
  ask({
    title: ["Merge ", named(name)],
    text: "Its photos join the other class, and its name goes. You can undo this.",
    field: { label: "Into", input: classInput({ value: confused_with ?? "", required: true }) },
    verb: "Merge",
    async act(typed) {
      const into = spelling(typed);
      await update({ action: "merge", name, into });
      location.replace(addressOfClass("classes", into));
    },
  });
}

function forget({ name, photos }) {
  const { revision } = store.catalogue;
  askToForget([named(name), ` and its ${count(photos, "photo")}`], async () => {
    await update({ action: "forget-class", name, revision });
    location.replace("#classes");
  });
}

function movePhotos(keys, was) {
  ask({
    title: `Move ${count(keys.length, "photo")}`,
    text: "A new name splits the class in two. You can undo this.",
    field: { label: "To", input: classInput({ required: true }) },
    verb: "Move",
    act(typed) {
      const answers = keys.map((key) => ({ key, label: spelling(typed), was }));
      return update({ action: "label", answers, confirm: true });
    },
  });
}

function gallery(name) {
  const selected = new Set();
  const tools = h("div.actions.selection");
  const tiles = h("div.tiles.large");
  const note = h("div.stack");

  function drawTools() {
    const keys = [...selected];
    const photos = count(keys.length, "photo");
    const forgetThem = () => askToForget(photos, () => update({ action: "forget-photos", keys }));
    if (!keys.length) return fill(tools, h("p.quiet", {}, "Select photos to move or forget them."));
    fill(
      tools,
      h("strong", {}, `${photos} selected`),
      button(".last", "Move", () => movePhotos(keys, name)),
      button(".risky", "Forget", forgetThem),
    );
  }

  function tile(key, index) {
    function toggle({ currentTarget }) {
      if (!selected.delete(key)) selected.add(key);
      currentTarget.ariaPressed = currentTarget.classList.toggle("ticked");
      drawTools();
    }
    const properties = { "aria-label": `Photo ${index + 1}`, "aria-pressed": false };
    return button(".tile", thumbnail(key), toggle, properties);
  }

  function draw({ keys, without_file }) {
    if (keys.length) drawTools();
    paged(tiles, keys, tile, PAGE);
    const text = `${count(without_file, "photo")} cannot be shown: the model knows of no file.`;
    fill(note, without_file > 0 && h("p.notice", {}, text));
  }

  get("teach/photos", { name }).then(draw, (error) => fill(note, failure(error)));
  return h("div.card.stack", {}, tools, tiles, note);
}
