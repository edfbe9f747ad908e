// How a class is doing, in a word and a colour.

import { bar, h, named, percent } from "../dom.js";
import { store } from "../store.js";

export const addressOfClass = (section, name) =>
  `#${section}?${new URLSearchParams({ class: name })}`;

export const classLink = (name) => h("a", { href: addressOfClass("classes", name) }, named(name));

export function health({ accuracy, photos }) {
  const { weak_below, enough_photos } = store.catalogue;
  if (accuracy === null) return { word: "Not measured", tone: "plain" };
  if (accuracy < weak_below) return { word: "Weak", tone: "bad" };
  if (photos < enough_photos) return { word: "Few photos", tone: "warn" };
  return { word: "Healthy", tone: "good" };
}

export function healthBar(each) {
  const { word, tone } = health(each);
  const share = (each.accuracy ?? 0) / 100;
  return h(
    "div.health",
    {},
    h(`span.tag.${tone}`, {}, word),
    h("span.figure", {}, each.accuracy === null ? "" : percent(share)),
    bar(share, tone),
  );
}

export const confusion = ({ confused_with }) =>
  confused_with !== null && [" · taken for ", classLink(confused_with)];
