// The frame around the views: the header, the address, and a server that is locked or gone.

import { hasToken, useToken } from "./api.js";
import { count, failure, fill, h, sentence } from "./dom.js";
import { on, refresh, store } from "./store.js";
import { showActivity } from "./views/activity.js";
import * as classDetail from "./views/class-detail.js";
import * as classes from "./views/classes.js";
import * as review from "./views/review.js";
import * as teach from "./views/teach.js";
import * as tryPhotos from "./views/try.js";

// A view has an `element` that keeps its state while hidden, and `show(name)` to draw it afresh.
const VIEWS = new Map(Object.entries({ try: tryPhotos, teach, review, classes }));
const byId = (id) => document.getElementById(id);

function route() {
  if (!store.catalogue) return;
  const [section, query] = location.hash.slice(1).split("?");
  if (!VIEWS.has(section)) {
    history.replaceState(null, "", store.catalogue.classes.length ? "#try" : "#teach");
    return route();
  }
  const name = new URLSearchParams(query).get("class");
  const view = section === "classes" && name ? classDetail : VIEWS.get(section);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${section}` ? "page" : null;
  }
  const arrives = !view.element.isConnected;
  if (arrives) fill(byId("view"), view.element);
  view.show(name);
  if (arrives) {
    view.element.querySelector("h1")?.focus();
    scrollTo(0, 0);
  }
}

function showCatalogue() {
  const { name, uploads, classes } = store.catalogue;
  const photos = classes.reduce((sum, each) => sum + each.photos, 0);
  document.title = `${name} · sril`;
  byId("model-name").textContent = name;
  byId("model-size").textContent = classes.length
    ? `${count(classes.length, "class")} · ${count(photos, "photo")}`
    : "A new model";
  byId("uploads").textContent = uploads;
  fill(byId("class-names"), classes.map((each) => h("option", { value: each.name })));
  byId("storage").hidden = document.querySelector("nav").hidden = false;
  route();
}

function showStatus() {
  const { error, status } = store;
  const isLocked = error?.status === 401;
  const trouble = error ? `${error.message}; this page keeps trying` : status.problem;
  byId("trouble").hidden = !trouble || isLocked;
  byId("trouble").textContent = trouble ? sentence(trouble) : "";
  if (isLocked) askForToken();
  if (error) return;
  byId("waiting").hidden = !status.waiting;
  byId("waiting").textContent = status.waiting;
  showActivity(byId("activity"));
}

function askForToken() {
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
  async function onsubmit(event) {
    event.preventDefault();
    useToken(input.value.trim());
    await refresh();
    if (store.error?.status === 401) askForToken();
    else route();
  }
  byId("model-size").textContent = store.catalogue ? byId("model-size").textContent : "Locked";
  fill(
    byId("view"),
    h(
      "form.card.unlock",
      { onsubmit },
      h("h1", {}, "This server needs its token"),
      h("p.quiet", {}, "Ask whoever started the server. It is kept until you close this tab."),
      h("label", {}, "Token", input),
      hasToken() && failure(new Error("that is not the token")),
      h("button.primary", {}, "Unlock"),
    ),
  );
  input.focus();
}

// A photo that misses its target must not replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());
addEventListener("hashchange", route);
document.querySelector("nav").onclick = () => byId("activity").classList.remove("news");
on("catalogue", showCatalogue);
on("status", showStatus);
refresh();
