"use strict";
// Small drawing helpers. Text only ever enters the page as text nodes and attribute values.

const PALETTE = ["#2f6fde", "#e8862a", "#1fa187", "#a45cd6", "#d9589c", "#4db3e0", "#8fae2b", "#9c6b45", "#5a54b8", "#d4b02a"];
const OUTSIDE = 0; // The job number that stands for plain Ray jobs.

const colourOf = (job) => (job === OUTSIDE ? "#7d8694" : PALETTE[(job - 1) % PALETTE.length]);
const byId = (id) => document.getElementById(id);
const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const TIMES = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const count = (number) => NUMBERS.format(number < 1000 ? number : Math.round(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (seconds) => TIMES.format(seconds * 1000);
const unitOf = (bytes) => (bytes < 10 * 2 ** 40 ? { size: 2 ** 30, name: "GiB" } : { size: 2 ** 40, name: "TiB" });
const inUnit = (bytes, { size }) => count(Number((bytes / size).toFixed(bytes < 10 * size ? 1 : 0)));
const amount = (name, value) => (name === "memory" ? `${inUnit(value, unitOf(value))} ${unitOf(value).name}` : count(value));
const outOf = (name, part, whole) => `${name === "memory" ? inUnit(part, unitOf(whole)) : count(part)} / ${amount(name, whole)}`;
const sum = (values) => values.reduce((a, b) => a + b, 0);

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function swatch(job) {
  const element = html("i", "swatch");
  element.style.background = colourOf(job);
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

// A path through [time, value] points that holds each value until the next, and the last until `end`.
function steps(points, x, y, end) {
  const moves = points.map(([time, value], index) => (index ? `H${x(time)}V${y(value)}` : `M${x(time)} ${y(value)}`));
  return `${moves.join("")}H${x(end)}`;
}

// Leaves alone the children that are the same, so that a selection or a tooltip survives an update.
function fill(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (old !== child && !old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}
