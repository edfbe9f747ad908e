// Building elements. Text only ever becomes text nodes, so no name can become markup.

const isShown = (child) => child !== null && child !== undefined && child !== false;

/** `h("button.primary", {onclick}, "Teach")`. Null and false children are left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name === "list" || name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

export const button = (style, label, onclick, properties = {}) =>
  h(`button${style}`, { type: "button", onclick, ...properties }, label);

/** A name that may be in any script, kept from reordering the words around it. */
export const named = (name) => h("bdi", {}, name);

export function count(number, noun) {
  const plural = noun.endsWith("s") ? "es" : "s";
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : plural}`;
}

export const percent = (share) => `${Math.round(100 * share)}%`;

export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".");

export const failure = (error) => h("p.notice.bad", { role: "alert" }, sentence(error.message));

/** A bar that is filled to `share`, from 0 to 1. */
export function bar(share, tone = "good") {
  const element = h(`span.bar.${tone}`, { "aria-hidden": true });
  element.style.setProperty("--share", share);
  return element;
}

export const heading = (title, explanation) =>
  h("header.heading", {}, h("h1", { tabIndex: -1 }, title), h("p.quiet", {}, explanation));

export const emptyState = (title, explanation, ...actions) =>
  h("div.card.empty", {}, h("h2", {}, title), h("p.quiet", {}, explanation), actions);

export const untaught = (explanation) =>
  emptyState(
    "This model knows nothing yet",
    explanation,
    h("a.button.primary", { href: "#teach" }, "Teach its first classes"),
  );

/** Fill `container` with the first items, and a button that shows more. */
export function paged(container, items, render, size) {
  const more = button(".more", "Show more", addPage);
  let shown = 0;
  function addPage() {
    more.remove();
    container.append(...items.slice(shown, (shown += size)).map(render));
    if (shown < items.length) container.append(more);
  }
  fill(container);
  addPage();
  return container;
}
