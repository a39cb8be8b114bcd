// The parts that pages are made of.

import { html } from "./dom.js";
import { ago, time, whole } from "./format.js";

const SHOWN_CHARACTERS = 300;

export const card = (title, ...children) =>
  html("section", { "data-key": typeof title === "string" ? title : null }, title && html("h2", {}, title), children);
export const pair = (...children) => html("div", { class: "pair" }, children);
export const row = (...children) => html("div", { class: "row" }, children);
export const note = (tone, ...children) => html("p", { class: tone }, children);
export const empty = (...children) => note("empty", children);
export const pill = (text, tone) => html("span", { class: `pill ${tone}` }, text);
export const dim = (...children) => html("span", { class: "dim" }, children);
export const tight = (...children) => html("span", { class: "tight" }, children);
export const prose = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
export const moment = (ms, now) => html("div", {}, tight(time(ms)), " ", tight(dim(ago(ms, now))));
export const button = (text, onclick, more = {}) => html("button", { type: "button", "data-key": text, onclick, ...more }, text);

export function code(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  if (text.length <= SHOWN_CHARACTERS) return html("code", { class: text.length > 40 ? "long" : null }, text);
  const start = html("span", { class: "closed" }, html("code", {}, `${text.slice(0, SHOWN_CHARACTERS / 2)}…`), " ");
  return html("details", { class: "long" }, html("summary", {}, start, dim(`all ${whole(text.length)} characters`)), html("code", {}, text));
}

// A row is a list of cells. With a `key` it keeps its element while other rows come and go.
export const keyed = (key, cells) => Object.assign(cells, { key });

export function table(heads, rows, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const line = (cells) => html("tr", { "data-key": cells.key }, cells.map((cell, at) => html("td", { "data-label": heads[at] }, html("div", {}, cell))));
  const head = html("thead", {}, html("tr", {}, heads.map((text) => html("th", {}, text))));
  return scrolling(html("table", {}, head, html("tbody", {}, rows.map(line))));
}

export const scrolling = (child) => html("div", { class: "scrolling", "data-key": "scrolling" }, child);

export const field = (label, name, more = {}) =>
  html("label", {}, label, html("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...more }));

// Each option is a value, or [value, text].
export function choice(label, name, options, chosen, more = {}) {
  const listed = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  const items = listed.map(([value, text]) => html("option", { value, selected: value === chosen, "data-key": value }, text));
  return html("label", {}, label, html("select", { name, "aria-label": label, ...more }, items));
}

export function form(action, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)), event.target);
  };
  return html("form", { onsubmit, "data-key": action }, children, html("button", {}, action));
}

// All that a page shows is in its address, so it can be bookmarked, and Back works.
export function address(page, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return `/#${page}${given.size ? "?" : ""}${given}`;
}

export const link = (text, page, query) => html("a", { href: address(page, query) }, text);

export function search(action, page, fixed, ...children) {
  const go = (values) => {
    history.pushState(null, "", address(page, { ...fixed, ...values }));
    dispatchEvent(new Event("hashchange"));
  };
  const made = form(action, go, children);
  made.setAttribute("role", "search");
  return made;
}

export const PAGE_ROWS = 25;
export const offsetOf = (query) => Math.max(0, parseInt(query.offset) || 0);

// For a list whose length is known, with the newest first.
export function pager(page, query, count) {
  const offset = offsetOf(query), to = (text, at) => link(text, page, { ...query, offset: at || null });
  if (count <= PAGE_ROWS && !offset) return null;
  const shown = offset < count ? `${whole(offset + 1)} to ${whole(Math.min(offset + PAGE_ROWS, count))}` : "none";
  return row(
    html("span", {}, offset > 0 && to("Newer", Math.max(0, offset - PAGE_ROWS))),
    dim(`${shown} of ${whole(count)}`),
    html("span", {}, offset + PAGE_ROWS < count && to("Older", offset + PAGE_ROWS)),
  );
}

// For a scan, which has only a cursor.
export const scanPager = (page, query, next) =>
  (next || query.after) && row(
    html("span", {}, query.after && link("First page", page, { ...query, after: null })),
    html("span", {}, next && link("Next page", page, { ...query, after: next })),
  );
