// A table's rows, each with the way to its explanation.

import { html } from "./dom.js";
import { time } from "./format.js";
import { code, dim, keyed, link, table, tight } from "./parts.js";

export const END = "end_ms";

export const escaped = (value) => String(value).replace(/[\\|]/g, "\\$&");

// As in a row key: with | between the fields, and so escaped if there are several.
export function keyText(schema, record, fields = schema.key) {
  const spelled = (field) => (field === END && record[field] % 1000 === 0 ? time(record[field]) : String(record[field]));
  return fields.map((field) => (schema.key.length > 1 ? escaped(spelled(field)) : spelled(field))).join("|");
}

export const byFields = (schema) => schema.key.filter((field) => field !== END);

function shown(value, field, type = "") {
  if (value == null) return dim("–");
  if (field === END) return tight(time(value));
  if (type.startsWith("timestamp")) return tight(value.replace("T", " ").replace(/Z$/, " UTC"));
  if (typeof value === "number") return tight(Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(8))));
  if (value.constructor !== Object) return code(value);
  return Object.entries(value).map(([name, inner]) => html("div", {}, dim(`${name} `), shown(inner)));
}

// `more` gives a row's further links.
export function rows(name, schema, records, ifEmpty, more = () => null) {
  const all = [...new Set(records.flatMap(Object.keys))].filter((field) => field !== "alert_id");
  const fields = [...schema.key, ...all.filter((field) => !schema.key.includes(field))];
  const lines = records.map((record) => {
    const key = keyText(schema, record), cells = fields.map((field) => shown(record[field], field, schema.fields[field]));
    return keyed(key, [html("span", { class: "links" }, more(record), link("Explain", "explain", { table: name, key })), ...cells]);
  });
  return table(["", ...fields.map((field) => (field === END ? "ended" : field))], lines, ifEmpty);
}
