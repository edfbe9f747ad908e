// The photo under review, its possible answers, and their keys.

import { get } from "../api.js";
import { button, count, fill, h, named, percent } from "../dom.js";
import { askToForget, classInput } from "../parts/dialog.js";
import { thumbnail } from "../parts/thumbnail.js";
import { classNamed, spelling, update } from "../store.js";

const MOST_CHOICES = 4;
const GROUP_SHOWN = 8;
const PAUSE_MS = 150;
export const KINDS = {
  suspect: { word: "Suspected label", tone: "bad" },
  doubtful: { word: "Doubtful", tone: "warn" },
  unknown: { word: "Unknown", tone: "plain" },
  sure: { word: "Sure", tone: "good" },
};

function question({ kind, label, suggestion }) {
  if (kind === "suspect") return ["Taught as ", named(label), ". Is it ", named(suggestion), "?"];
  return kind === "unknown" ? "What is this?" : ["Is this ", named(suggestion), "?"];
}

/** Returns the card's `element`, and `keys`, which maps a key's name to its action. */
export function reviewCard(queue, redraw) {
  const item = queue.current;
  const given = queue.answers.get(item.key);
  const isTaught = item.label !== null;
  const isSuggested = item.kind !== "unknown";
  const group = queue.unanswered((o) => o !== item && o.group !== null && o.group === item.group);
  const withGroup = h("input", { type: "checkbox" });
  const keys = new Map();
  const shortcut = (key, text, action, properties = {}) => {
    keys.set(key, action);
    return button("", [h("kbd", {}, key.toUpperCase()), text], action, properties);
  };

  function answer(label) {
    queue.answer(withGroup.checked ? [item, ...group] : [item], () => label);
    redraw();
  }

  const choices = h("div.choices");
  function drawChoices(candidates) {
    const scores = new Map(candidates.map(({ label, score }) => [label, score]));
    // Scores mislead for a photo of no known class, and for one that the model was fitted to.
    const isScored = isSuggested && !isTaught;
    const names = new Set([item.suggestion, item.label, given?.label, ...scores.keys()]);
    const choice = (name, index) =>
      shortcut(
        String(index + 1),
        [
          thumbnail(classNamed(name)?.cover),
          h("span.clipped", {}, named(name)),
          name === item.label && h("span.quiet", {}, "keep"),
          isScored && scores.has(name) && h("span.figure", {}, percent(scores.get(name))),
          isSuggested && index === 0 && h("kbd.wide", {}, "Enter"),
        ],
        () => answer(name),
        { "aria-pressed": name === given?.label },
      );
    fill(choices, [...names].filter(Boolean).slice(0, MOST_CHOICES).map(choice));
  }
  drawChoices([]);
  if (item.suggestion !== null) {
    if (isSuggested) keys.set("enter", () => answer(item.suggestion));
    // Only for a photo that the user stops at. A failure merely leaves the list short.
    setTimeout(() => {
      if (choices.isConnected) get(`teach/photos/${item.key}/candidates`).then(drawChoices, () => {});
    }, PAUSE_MS);
  }

  const input = classInput({ placeholder: "Or type a class", "aria-label": "Class" });
  input.addEventListener("keydown", ({ key }) => key === "Escape" && input.blur());
  keys.set("n", () => input.focus());
  function onsubmit(event) {
    event.preventDefault();
    if (spelling(input.value)) answer(spelling(input.value));
  }

  const forget = () =>
    askToForget("this photo", () => update({ action: "forget-photos", keys: [item.key] }));
  function withdraw() {
    queue.withdraw([item.key]);
    redraw();
  }
  if (group.length) keys.set("g", () => withGroup.click());

  const { word, tone } = KINDS[item.kind];
  const place = h("span.quiet", {}, `${queue.position + 1} of ${queue.items.length}`);
  const details = h(
    "div.stack",
    {},
    h("div.actions.spread", {}, h(`span.tag.${tone}`, {}, word), place),
    h("h2", {}, question(item)),
    choices,
    h("form.typed", { onsubmit }, h("kbd", {}, "N"), input, h("button", {}, "Set")),
    group.length > 0 &&
      h(
        "label.group",
        {},
        h("span", {}, h("kbd", {}, "G"), withGroup, `Also ${count(group.length, "similar photo")}`),
        h("span.tiles", {}, group.slice(0, GROUP_SHOWN).map(({ key }) => thumbnail(key))),
      ),
    h(
      "div.actions",
      {},
      isTaught
        ? shortcut("x", "Forget photo", forget)
        : shortcut("x", "Discard", () => answer(null), { "aria-pressed": given?.label === null }),
      given && shortcut("u", "Clear answer", withdraw),
    ),
  );
  const photo = thumbnail(item.key, "large", "The photo under review");
  return { element: h("article.card.reviewed", {}, photo, details), keys };
}
