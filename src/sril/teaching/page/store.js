// What the server last said. Polling keeps it current when another tab or a command acts.

import * as api from "./api.js";

const IDLE_MS = 1000;
const BUSY_MS = 250;

export const store = { status: null, catalogue: null, error: null };

const events = new EventTarget();
let polling = Promise.resolve();
let timer;

/** `name` is "status" or "catalogue". The listener runs whenever that part changes. */
export function on(name, listener) {
  events.addEventListener(name, listener);
}

export function refresh() {
  polling = polling.then(poll);
  return polling;
}

async function poll() {
  const before = JSON.stringify([store.status, store.error?.message]);
  const catalogue = store.catalogue;
  try {
    const status = await api.get("teach/status");
    if (status.revision !== catalogue?.revision) store.catalogue = await api.get("teach/catalogue");
    Object.assign(store, { status, error: null });
  } catch (error) {
    store.error = error;
  }
  if (store.catalogue !== catalogue) events.dispatchEvent(new Event("catalogue"));
  if (JSON.stringify([store.status, store.error?.message]) !== before) {
    events.dispatchEvent(new Event("status"));
  }
  clearTimeout(timer);
  if (store.error?.status !== 401) timer = setTimeout(refresh, isBusy() ? BUSY_MS : IDLE_MS);
}

export const isBusy = () => store.status?.jobs.some((job) => !job.finished) ?? false;

export const classNamed = (name) => store.catalogue.classes.find((each) => each.name === name);

/** The model's own spelling of a typed name, or the name itself if it is new. */
export function spelling(typed) {
  const name = typed.normalize().trim().replace(/\s+/g, " ");
  const alike = (each) => each.name.toLowerCase() === name.toLowerCase();
  return store.catalogue.classes.find(alike)?.name ?? name;
}

/** Ask for an update and wait for its end. Throws if it is refused or fails. */
export async function update(change) {
  const { id } = await api.post("teach/updates", change);
  for (;;) {
    await refresh();
    if (!store.error) {
      const job = store.status.jobs.find((each) => each.id === id);
      if (!job) throw new Error("the server was restarted; check whether the update was made");
      if (job.error) throw new Error(job.error);
      if (job.finished) return;
    }
    await new Promise((resolve) => setTimeout(resolve, store.error ? IDLE_MS : BUSY_MS));
  }
}
