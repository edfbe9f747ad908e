// The review queue's state: its photos, the place in it, and the answers not yet applied.

const SAVED = "review-answers";

export class Queue {
  items = [];
  position = 0;
  /** By key: `{label, was}`, where a null label discards the photo. They outlast a reload. */
  answers = new Map(JSON.parse(sessionStorage.getItem(SAVED)));

  /** Undefined once the user has gone past the last photo. */
  get current() {
    return this.items[this.position];
  }

  /** Take a newer list, and stay at the same photo if it is still there. */
  replace(items) {
    const key = this.current?.key;
    this.items = items;
    this.position = items.findIndex((item) => item.key === key);
    if (this.position < 0) this.rewind();
  }

  /** Go to the first photo that has no answer. */
  rewind() {
    this.position = -1;
    this.#advance();
  }

  move(steps) {
    this.position = Math.max(0, Math.min(this.position + steps, this.items.length));
  }

  /** `labelOf` gives each item's answer. Goes on to the next photo that has none. */
  answer(items, labelOf) {
    for (const item of items) this.answers.set(item.key, { label: labelOf(item), was: item.label });
    this.#save();
    if (this.answers.has(this.current?.key)) this.#advance();
  }

  withdraw(keys) {
    for (const key of keys) this.answers.delete(key);
    this.#save();
  }

  unanswered(fits) {
    return this.items.filter((item) => !this.answers.has(item.key) && fits(item));
  }

  #advance() {
    do this.position += 1;
    while (this.current && this.answers.has(this.current.key));
  }

  #save() {
    sessionStorage.setItem(SAVED, JSON.stringify([...this.answers]));
  }
}
