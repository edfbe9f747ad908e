// The panel beside every view: work in progress, the last update's verdict, undo and history.

import { button, count, failure, fill, h, named, percent } from "../dom.js";
import { classLink } from "../parts/health.js";
import { isBusy, store, update } from "../store.js";

const NAMES_SHOWN = 5;
const EVENTS = { rename: "Renamed a class", merge: "Merged classes", threshold: "Set the threshold" };

const working = h("div.stack");
const outcome = h("div.stack", { "aria-live": "polite" });
const past = h("div.stack");
let drawnFor = null;
let dismissed = null;

export function showActivity(panel) {
  if (!working.isConnected) fill(panel, working, outcome, past);
  const { jobs, revision } = store.status;
  fill(working, progress());
  const last = jobs.findLast((job) => job.finished);
  // A verdict is of one revision, and says nothing of what a command has done since.
  const job = last && last.id !== dismissed && last.revision === revision ? last : null;
  const wanted = `${job?.id} ${revision} ${isBusy()}`;
  if (wanted === drawnFor) return;
  drawnFor = wanted;
  function dismiss() {
    dismissed = job.id;
    showActivity(panel);
  }
  fill(outcome, job && !isBusy() && result(job, dismiss));
  fill(past, history());
  panel.classList.toggle("news", Boolean(job) || isBusy());
  if (isBusy()) working.scrollIntoView({ block: "nearest" });
}

function progress() {
  const { activity, jobs } = store.status;
  if (!activity) return null;
  const { title, step, share } = activity;
  const queued = jobs.filter((job) => !job.finished).length - 1;
  return h(
    "section.card.stack",
    {},
    h("h2", {}, title),
    h("progress", { "aria-label": title, ...(share ? { value: share } : {}) }),
    step && h("p.quiet", {}, step, share > 0 && `: ${percent(share)}`),
    queued > 0 && h("p.quiet", {}, `Then ${count(queued, "more update")}.`),
    store.catalogue.classes.length > 0 && h("p.quiet", {}, "Predictions go on meanwhile."),
  );
}

function result({ title, error, summary, verdict }, dismiss) {
  return h(
    "section.card.stack.verdict",
    {},
    h("p.eyebrow", {}, error ? "Update failed" : "Latest update"),
    button(".close", "×", dismiss, { "aria-label": "Dismiss" }),
    h("h2", {}, error ? title : summary[0]),
    error && failure(new Error(error)),
    summary.slice(1).map((line) => h("p.quiet", {}, line)),
    verdict && findings(verdict),
  );
}

function findings(verdict) {
  const { losses, weak_classes, small_classes, unmeasured_classes } = verdict;
  const whole = (accuracy) => percent(accuracy / 100);
  const likely = (interval) => interval && `likely ${interval.map(Math.round).join(" to ")}`;
  const before = verdict.old_accuracy_before;
  const figure = (label, accuracy, ...notes) =>
    accuracy !== null &&
    h(
      "div",
      {},
      h("span.quiet", {}, label),
      h("strong", {}, whole(accuracy)),
      notes.map((note) => note && h("span.quiet", {}, note)),
    );
  const loss = ({ name, before, after, lost_to }) => [
    classLink(name),
    ` ${whole(before)} → ${whole(after)}, mostly to `,
    named(lost_to),
  ];
  const weak = ({ name, accuracy, taken_for }) => [
    classLink(name),
    ` ${whole(accuracy)}, taken for `,
    named(taken_for),
  ];
  const measured = verdict.measured_by
    ? `Measured by ${verdict.measured_by}, on ${count(verdict.measured_photos, "photo")}.`
    : "Accuracy is not measured: no photo could be set aside.";
  return [
    h(
      "div.figures",
      {},
      figure("New classes", verdict.new_accuracy, likely(verdict.new_interval)),
      figure(
        "Old classes",
        verdict.old_accuracy,
        before !== null && `was ${whole(before)}`,
        likely(verdict.old_interval),
      ),
    ),
    h("p.quiet", {}, measured),
    listing("Lost accuracy", losses, loss),
    listing("Weak: add photos", weak_classes, weak),
    listing("Too few photos to be sure", [...small_classes, ...unmeasured_classes], classLink),
    !verdict.calibrated &&
      h("p.quiet", {}, "With so few photos, scores are rough and nothing is flagged unknown."),
  ];
}

function listing(title, items, describe) {
  if (!items.length) return null;
  const others = items.length - NAMES_SHOWN;
  const lines = items.slice(0, NAMES_SHOWN).map((item) => h("li", {}, describe(item)));
  const rest = others > 0 && h("li.quiet", {}, `and ${others} more`);
  return h("div", {}, h("h3", {}, title), h("ul.plain", {}, lines, rest));
}

function history() {
  const { history, undo_steps, revision } = store.catalogue;
  const problem = h("div.stack");
  const undo = () => update({ action: "undo", revision }).catch((e) => fill(problem, failure(e)));
  const event = ({ time, ...facts }, index) =>
    h(
      "li",
      {},
      h(
        "div",
        {},
        described(facts),
        h("time.quiet", { dateTime: time }, when(time)),
      ),
      index === 0 && undo_steps > 0 && button("", "Undo", undo, { disabled: isBusy() }),
    );
  return h(
    "section.card.stack",
    {},
    h("p.eyebrow", {}, "History"),
    history.length
      ? h("ol.plain.history", {}, history.toReversed().map(event))
      : h("p.quiet", {}, "After each update, you will see here what it did to every class."),
    problem,
  );
}

function described({ action, photos, relabelled }) {
  if (action in EVENTS) return EVENTS[action];
  if (action === "forget") return `Forgot ${count(photos, "photo")}`;
  if (!relabelled) return `Learned ${count(photos ?? 0, "photo")}`;
  return `Moved ${count(relabelled, "photo")}${photos ? ` and learned ${photos}` : ""}`;
}

const when = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
