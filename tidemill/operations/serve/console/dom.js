// Elements are built from text nodes, never from markup, so data cannot become part of the page.

const SVG = "http://www.w3.org/2000/svg";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

export const card = (title, ...children) => html("section", {}, title && html("h2", {}, title), children);
export const empty = (text) => html("p", { class: "empty" }, text);
export const pill = (text, tone) => html("span", { class: `pill ${tone}` }, text);
export const tight = (text) => html("span", { class: "tight" }, text);
export const prose = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));
export const code = (value) => html("code", {}, typeof value === "string" ? value : JSON.stringify(value));

export function table(heads, rows, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, line("th", heads), rows.map((cells) => line("td", cells)));
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const number = (value) => compact.format(value);
export const time = (ms) => new Date(ms).toISOString().slice(0, 19).replace("T", " ") + " UTC";

export function span(seconds) {
  if (seconds == null) return "–";
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${number(seconds / size)} ${unit}`;
}

// An id may have more digits than a JavaScript number holds.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

export async function get(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const answer = await fetch(path, { headers, signal: AbortSignal.timeout(30000) }).catch(() => {
    throw new Error("tidemill serve does not answer");
  });
  const text = await answer.text();
  const body = answer.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact) : { detail: text };
  if (!answer.ok) throw Object.assign(new Error(body.detail), { status: answer.status });
  return body;
}
