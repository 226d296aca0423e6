"use strict";
// DOM construction and number formatting. Text from a task is always inserted as a text node, never as markup.

const getElement = (id) => document.getElementById(id);

function populateElement(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const key in value) element.style.setProperty(key, value[key]);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

const createHtml = (tag, properties = {}, ...children) => populateElement(document.createElement(tag), properties, children);
const createSvg = (tag, properties = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

function setContent(id, ...children) {
  getElement(id).replaceChildren();
  populateElement(getElement(id), {}, children);
}

// Calls `render`, and then focuses the new element that has the focused one's id, or else the element `fallbackId`.
function preserveFocus(render, fallbackId) {
  const focusedElement = document.activeElement;
  render();
  if (focusedElement.isConnected) return;
  const replacement = getElement(focusedElement.id);
  replacement?.focus({ preventScroll: true }); // This has no effect on a hidden or disabled element.
  if (document.activeElement !== replacement) getElement(fallbackId).focus({ preventScroll: true });
}

const createChip = (text, className) => createHtml("span", { class: `chip ${className}` }, text);
const createPlaceholder = (text) => createHtml("div", { class: "empty" }, text);

const formatInteger = (value) => value.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
// The value is not rounded, because rounding could move it across a bound of a safe range.
const formatTolerance = (value) => (value === 0 || value >= 0.1 ? `${value}` : value.toExponential());

// A fraction strictly between 0 and 1 is never rounded to 0% or 100%.
function formatPercent(fraction) {
  const rounded = +(100 * fraction).toFixed(1);
  if (rounded === 0 && fraction > 0) return "<0.1%";
  return rounded === 100 && fraction < 1 ? ">99.9%" : `${rounded}%`;
}

// Each entry of `units` is 1,000 times the previous one.
function formatWithUnit(value, units) {
  if (value == null) return null;
  const rounded = +value.toPrecision(3);
  const unitIndex = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(rounded || 1) / 3)));
  return `${+(rounded / 1000 ** unitIndex).toPrecision(3)}${units[unitIndex]}`;
}

const formatQuantity = (value) => formatWithUnit(value, ["", " k", " M", " G", " T", " P"]);
const formatDuration = (microseconds) => formatWithUnit(microseconds, [" µs", " ms", " s"]);
const formatBytes = (byteCount) => formatWithUnit(byteCount, [" B", " kB", " MB", " GB", " TB"]);
const formatHardware = (name) => (name === "cpu" ? "a CPU, not a GPU" : name);

function hideTooltip() {
  getElement("tooltip").hidden = true;
}

// Shows `text` next to a mouse pointer. A touch gets no tooltip, because no later event would hide it.
function updateTooltip(event, text) {
  if (!text || event.pointerType !== "mouse") return hideTooltip();
  const tooltip = getElement("tooltip");
  tooltip.hidden = false;
  tooltip.textContent = text;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
}
