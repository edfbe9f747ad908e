// Review: a queue of photos that wait for a label, and of taught labels that look wrong.

import { get, post } from "../api.js";
import { button, count, emptyState, failure, fill, h, heading } from "../dom.js";
import { dropzone } from "../parts/dropzone.js";
import { thumbnail } from "../parts/thumbnail.js";
import { Uploader } from "../parts/uploader.js";
import { on, refresh, store, update } from "../store.js";
import { KINDS, reviewCard } from "./review-card.js";
import { Queue } from "./review-queue.js";

const STRIP_BEHIND = 2;
const STRIP_LENGTH = 14;

const queue = new Queue();
const uploader = new Uploader();
const stage = h("div.stack");
const controls = h("div.stack");
const notes = h("div.stack");
const problem = h("div.stack");
const work = h("fieldset.stack", {}, stage, controls);
const zone = dropzone("Drop unlabelled photos here to have them sorted", async (photos) => {
  await uploader.send(photos);
  hasNewPhotos = true;
  await refresh();
  reload();
});
const title = heading(
  "Review",
  "Label the photos that the model doubts, and check taught labels that look wrong.",
);
let cardKeys = new Map();
let loadedFor = null;
let isLoading = false;
let hasNewPhotos = false;

export const element = h("section.stack", {}, title, problem, work, notes, uploader.element, zone);

/** Fetch the queue, if the model or the waiting photos have changed since it was fetched. */
export async function show() {
  const wanted = `${store.catalogue.revision} ${store.status.waiting}`;
  if (!element.isConnected || isLoading || uploader.isBusy || wanted === loadedFor) return;
  [loadedFor, isLoading] = [wanted, true];
  if (!queue.items.length) {
    const waiting = h("progress", { "aria-label": "Loading" });
    fill(stage, emptyState("Looking through the photos", "A large pile takes a while.", waiting));
  }
  try {
    const review = await get("teach/review");
    await dropOvertakenAnswers();
    const before = queue.current?.key;
    queue.replace(review.items);
    if (hasNewPhotos) {
      hasNewPhotos = false;
      queue.rewind();
      title.querySelector("h1").focus();
    }
    fill(notes, review.notes.map((note) => h("p.notice", {}, note)));
    // Drawing the same photo again would wipe a name that is half typed.
    if (queue.current?.key === before && stage.querySelector("input:focus")) drawControls();
    else draw();
  } catch (error) {
    queue.items = [];
    const retry = button("", "Try again", reload);
    fill(stage, emptyState("The queue cannot be shown", "", failure(error), retry));
    fill(controls);
  }
  isLoading = false;
  show();
}

/** An answer no longer stands once its photo has been relabelled or removed elsewhere. */
async function dropOvertakenAnswers() {
  const answers = [...queue.answers];
  const labels = await post("teach/labels", [...queue.answers.keys()]);
  queue.withdraw(answers.filter(([key, { was }]) => labels[key] !== was).map(([key]) => key));
}

function reload() {
  loadedFor = null;
  return show();
}

on("status", () => store.catalogue && !store.error && show());

function draw() {
  const card = queue.current && reviewCard(queue, draw);
  cardKeys = card?.keys ?? new Map();
  fill(stage, card?.element ?? ending());
  drawControls();
}

function ending() {
  if (!queue.items.length) {
    return emptyState("Nothing to review", "No photo is waiting, and no label looks wrong.");
  }
  const skipped = queue.unanswered(() => true).length;
  return emptyState(
    "That is the end of the queue",
    `${count(queue.answers.size, "photo")} answered and ${skipped} skipped. ` +
      "The model changes only when you apply your answers.",
  );
}

function move(steps) {
  queue.move(steps);
  draw();
}

function drawControls() {
  if (!queue.items.length && !queue.answers.size) return fill(controls);
  const first = Math.max(0, queue.position - STRIP_BEHIND);
  const frame = ({ key, kind }, offset) =>
    button(
      `.tile.${KINDS[kind].tone}${queue.answers.has(key) ? ".ticked" : ""}`,
      thumbnail(key),
      () => move(first + offset - queue.position),
      {
        "aria-label": `Photo ${first + offset + 1}: ${KINDS[kind].word}`,
        "aria-current": key === queue.current?.key,
        tabIndex: -1,
      },
    );
  const sure = queue.unanswered(({ kind }) => kind === "sure");
  function acceptSure() {
    queue.answer(sure, ({ suggestion }) => suggestion);
    draw();
  }
  const answers = queue.answers.size;
  const key = (name) => h("kbd", {}, name);
  fill(
    controls,
    h("div.strip", {}, queue.items.slice(first, first + STRIP_LENGTH).map(frame)),
    h(
      "div.actions",
      {},
      button("", [key("←"), "Back"], () => move(-1), { disabled: !queue.position }),
      button("", [key("→"), "Skip"], () => move(1), { disabled: !queue.current }),
      sure.length > 0 && button("", `Accept ${count(sure.length, "sure label")}`, acceptSure),
      button(".primary.last", [key("A"), `Apply ${count(answers, "answer")}`], apply, {
        disabled: !answers,
      }),
    ),
  );
}

async function apply() {
  const answers = [...queue.answers].map(([key, answer]) => ({ key, ...answer }));
  if (!answers.length) return;
  fill(problem);
  work.disabled = true;
  try {
    await update({ action: "label", answers, confirm: true });
    queue.withdraw(answers.map(({ key }) => key));
  } catch (error) {
    fill(problem, failure(error));
  }
  await reload();
  work.disabled = false;
}

const QUEUE_KEYS = new Map([
  ["arrowleft", () => move(-1)],
  ["arrowright", () => move(1)],
  ["a", apply],
]);

addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  const takers = "dialog, input:not([type=checkbox])" + (key === "enter" ? ", a, button" : "");
  const isOpen = element.isConnected && !work.disabled && queue.items.length;
  if (!isOpen || isModified || event.target.closest(takers)) return;
  const action = cardKeys.get(key) ?? QUEUE_KEYS.get(key);
  if (!action) return;
  event.preventDefault();
  action();
});
