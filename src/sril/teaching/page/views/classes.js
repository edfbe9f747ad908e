// Classes: every class's count and health, and what it is confused with.

import { count, emptyState, fill, h, heading, paged, untaught } from "../dom.js";
import { classLink, confusion, healthBar } from "../parts/health.js";
import { thumbnail } from "../parts/thumbnail.js";
import { store } from "../store.js";

const PAGE = 60;
const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });
const ORDERS = new Map([
  ["Weakest first", (a, b) => (a.accuracy ?? -1) - (b.accuracy ?? -1) || byName(a, b)],
  ["Fewest photos first", (a, b) => a.photos - b.photos || byName(a, b)],
  ["By name", byName],
]);

const search = h("input", {
  type: "search",
  placeholder: "Find a class",
  "aria-label": "Find a class",
  oninput: show,
});
const options = [...ORDERS.keys()].map((name) => h("option", {}, name));
const order = h("select", { "aria-label": "Order", onchange: show }, options);
const tools = h("div.tools", {}, search, order);
const list = h("div");
const title = heading(
  "Classes",
  "Accuracy is measured on taught photos that were set aside in turn. Expect less on new ones.",
);

export const element = h("section.stack", {}, title, tools, list);

export function show() {
  const { classes } = store.catalogue;
  tools.hidden = !classes.length;
  if (!classes.length) return fill(list, untaught("Each class will be listed here with its health."));
  const wanted = search.value.trim().toLowerCase();
  const found = classes.filter(({ name }) => name.toLowerCase().includes(wanted));
  if (!found.length) return fill(list, emptyState("No class has that name", "Try fewer letters."));
  fill(list, paged(h("div.card.rows"), found.sort(ORDERS.get(order.value)), row, PAGE));
}

const row = (each) =>
  h(
    "article.row",
    {},
    thumbnail(each.cover),
    h(
      "div",
      {},
      h("h2", {}, classLink(each.name)),
      h("p.quiet", {}, count(each.photos, "photo"), confusion(each)),
    ),
    healthBar(each),
  );
