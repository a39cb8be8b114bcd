// Elements are built from text nodes, never from markup, so data cannot become part of the page.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onsubmit", "oninput", "onchange"];

const flat = (children) => [children].flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flat(children));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

// Make an element's children like these. What is there already stays in place, and so keeps its
// scroll, focus, selection and typed text. So a handler must find its element by its event.
export function draw(parent, children) {
  drawNodes(parent, [...html("div", {}, children).childNodes]);
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function drawNodes(parent, wanted) {
  const kept = new Set(wanted.map(identity));
  let old = parent.firstChild;
  const remove = () => {
    const gone = old;
    old = old.nextSibling;
    gone.remove();
  };
  for (const node of wanted) {
    while (old && !kept.has(identity(old))) remove();
    if (old && identity(old) === identity(node)) {
      update(old, node);
      old = old.nextSibling;
    } else {
      parent.insertBefore(node, old);
    }
  }
  while (old) remove();
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) return updateText(old, node.data);
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) old[name] = node[name];
  drawNodes(old, [...node.childNodes]);
}

// Only the part that differs is replaced, which leaves a selection in the rest alone.
function updateText(old, text) {
  if (old.data === text) return;
  const most = Math.min(old.length, text.length);
  let start = 0, end = 0;
  while (start < most && old.data[start] === text[start]) start++;
  while (end < most - start && old.data.at(-1 - end) === text.at(-1 - end)) end++;
  old.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}
