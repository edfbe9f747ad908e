// Try: what the model makes of a photo. Nothing is kept unless the user asks.

import { forEachInTurn, sendPhoto } from "../api.js";
import { bar, button, failure, fill, h, heading, named, percent, untaught } from "../dom.js";
import { dropzone } from "../parts/dropzone.js";
import { preview, thumbnail } from "../parts/thumbnail.js";
import { refresh, store } from "../store.js";

const MOST_SHOWN = 60;

const results = h("div.results", { "aria-live": "polite" });
const note = h("div.stack");
const body = h("div.stack");
const zone = dropzone("Drop or paste photos here", (photos) => tryAll(photos.map((p) => p.file)));
const title = heading("Try it", "See what the model makes of a photo. Tried photos are not kept.");

export const element = h("section.stack", {}, title, body);

export function show() {
  if (store.catalogue.classes.length) fill(body, zone, note, results);
  else fill(body, untaught("Once it has a few photos of each class, you can try it here."));
}

addEventListener("paste", ({ clipboardData }) => {
  if (zone.isConnected) tryAll([...clipboardData.files]);
});

async function tryAll(files) {
  const tooMany = `Only the first ${MOST_SHOWN} are tried. To label a whole pile, use Review.`;
  fill(note, files.length > MOST_SHOWN && h("p.notice", {}, tooMany));
  const tries = files.slice(0, MOST_SHOWN).map((file) => ({
    file,
    answer: h("div.answer", {}, h("progress", { "aria-label": "Looking" })),
  }));
  const cards = tries.map(({ file, answer }) => h("article.card", {}, preview(file), answer));
  fill(results, [...cards, ...results.children].slice(0, MOST_SHOWN));
  await forEachInTurn(tries, async ({ file, answer }) => {
    const name = h("p.quiet.clipped", {}, named(file.name));
    try {
      fill(answer, name, described(await sendPhoto("predict?top=3", file), file));
    } catch (error) {
      fill(answer, name, failure(error));
    }
  });
}

function described({ label, unknown, top, accepted }, file) {
  const extra = h("div.stack");
  const action = (text, work) =>
    button(".link", text, async ({ target }) => {
      target.disabled = true;
      try {
        extra.append(await work(file));
        target.remove();
      } catch (error) {
        fill(extra, failure(error));
        target.disabled = false;
      }
    });
  const candidate = ({ label, score }) =>
    h(
      "li",
      {},
      h("span.clipped", {}, named(label)),
      h("span.figure", {}, percent(score)),
      bar(score),
    );
  return [
    h("h2", {}, unknown ? h("span.tag.warn", {}, "Unknown") : named(label)),
    unknown
      ? h("p.quiet", {}, "It is unlike all that was taught. The nearest class is ", named(label), ".")
      : h("ol.candidates", {}, top.map(candidate)),
    !unknown && accepted === false && h("p.quiet", {}, "Too doubtful for the threshold to accept."),
    h("div.actions", {}, action("Why?", similarPhotos), action("Keep for review", keep)),
    extra,
  ];
}

async function similarPhotos(file) {
  const figure = ({ key, label }) =>
    h("figure", {}, thumbnail(key), h("figcaption.clipped", { title: label }, named(label)));
  const figures = (await sendPhoto("teach/similar", file)).map(figure);
  return h("div", {}, h("p.quiet", {}, "The nearest taught photos:"), h("div.similar", {}, figures));
}

async function keep(file) {
  const { label } = await sendPhoto("teach/photos", file);
  await refresh();
  if (label !== null) return h("p.quiet", {}, "This photo is already taught, as ", named(label));
  return h("p.quiet", {}, "Kept. It is waiting in ", h("a", { href: "#review" }, "Review"), ".");
}
