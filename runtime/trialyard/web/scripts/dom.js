"use strict";
// Making and updating elements. Text only ever enters the page as text nodes and attribute values.

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);

// `attributes` is a class, or an object. Children that are false, 0 or empty are left out.
function html(tag, attributes = "", ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value !== "" && value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const link = (href, ...children) => html("a", { href }, ...children);
const note = (...children) => html("small", "", ...children);
const heading = (title, ...more) => html("header", "", html("h2", "", title), ...more);
const tableOf = (columns, rows) => [
  html(
    "thead",
    "",
    html(
      "tr",
      "",
      columns.map((each) => html("th", "", each)),
    ),
  ),
  html("tbody", "", rows),
];

// A click on an element with `data-action` calls the function of that name here, with the element's `data-value`.
// So elements hold no listeners of their own, and `fill` is free to reuse them.
const actions = {};
const button = (action, value, attributes, ...children) =>
  html("button", { type: "button", "data-action": action, "data-value": value, ...attributes }, ...children);

document.addEventListener("click", ({ target }) => {
  const element = target.closest("a, [data-action]");
  if (element?.dataset.action) actions[element.dataset.action](element.dataset.value ?? "", element);
});

// Makes `parent` hold the like of `children`, changing only what differs, so that the keyboard's focus, a selection
// and a scroll position survive an update. Children with a `data-key` are matched by it, and the rest by position.
function fill(parent, ...children) {
  const fresh = [...html("div", "", ...children).childNodes];
  const keyed = new Map([...parent.children].map((old) => [old.dataset.key, old]));
  const wanted = new Set(fresh.map((child) => child.dataset?.key));
  for (const [key, old] of keyed) if (key !== undefined && !wanted.has(key)) old.remove();
  fresh.forEach((child, index) => {
    const here = parent.childNodes[index] ?? null,
      key = child.dataset?.key;
    const old = key === undefined ? (here?.dataset?.key === undefined ? here : null) : keyed.get(key);
    if (!old) return parent.insertBefore(child, here);
    if (old !== here) keepingFocus(() => parent.insertBefore(old, here));
    update(old, child);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

function keepingFocus(move) {
  const focused = document.activeElement;
  move();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof HTMLElement)) return old.replaceWith(fresh);
  // Something else draws inside it, such as a chart.
  if ("own" in old.dataset && "own" in fresh.dataset) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    // The page's policy forbids setting a style as an attribute. Whether details are open is the reader's choice.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (name === "open" && "chosen" in old) continue;
    else if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  fill(old, [...fresh.childNodes]);
}

document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) details.chosen = true;
});

function show(element, ...children) {
  element.hidden = !children.flat().some(Boolean);
  fill(element, ...children);
}

function swatch(colour) {
  const element = html("i", "swatch");
  element.style.background = colour;
  return element;
}

// `parts` are [colour, amount] pairs. `used` is a percentage, or null where nothing is measured.
function gauge(parts, whole, used = null) {
  const element = html("div", used === null ? "gauge" : "gauge measured");
  let end = 0;
  const stops = parts.map(([colour, part]) => `${colour} 0 ${(end += (100 * part) / whole)}%`);
  if (stops.length && whole) element.style.background = `linear-gradient(90deg, ${stops}, var(--free) 0)`;
  if (used !== null) element.style.setProperty("--used", `${used}%`);
  return element;
}

// By way of a selection, since browsers offer their clipboard's own interface only over HTTPS.
actions.copy = (id, element) => {
  getSelection().selectAllChildren(byId(id));
  element.nextElementSibling.textContent = document.execCommand("copy") ? "Copied" : "Selected: press Ctrl-C";
};
const copyButton = (id) => [button("copy", id, {}, "Copy"), html("small", { role: "status", "data-own": true })];
