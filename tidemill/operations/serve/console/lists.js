// The pages that are plain lists.

import { card, code, empty, get, html, pill, prose, table, time } from "./dom.js";
import { link } from "./explain.js";

const ROWS_SHOWN = 12;

export async function letters(status) {
  const found = await get("/dead-letters");
  const rows = found.map((each) => [code(each.id), each.step, [each.error, html("div", { class: "dim" }, each.place)], code(each.record ?? "–")]);
  const shown = found.length < status.dead_letters ? `: the first ${found.length} of ${status.dead_letters}` : "";
  return card(`Dead letters${shown}`,
    table(["Id", "Step", "Error and place", "Record"], rows, "No record has been passed by."),
    found.length > 0 && html("p", { class: "dim" }, "After a fix, run ", code("tidemill dead-letters JOB --replay")),
  );
}

export async function alerts(status) {
  const [found, tables] = await Promise.all([get("/recent"), get("/tables")]);
  const cards = (named, title, ifEmpty) =>
    Object.entries(named).map(([name, records]) => {
      const fields = Object.keys(tables[name].fields).filter((field) => !["end_ms", "alert_id"].includes(field));
      const escaped = (value) => (tables[name].key.length > 1 ? String(value).replace(/[\\|]/g, "\\$&") : value);
      const rows = records.slice(0, ROWS_SHOWN).map((record) => [
        html("a", { href: link(name, tables[name].key.map((field) => escaped(record[field])).join("|")) }, time(record.end_ms)),
        ...fields.map((field) => shown(record[field])),
      ]);
      return card(`${title} ${name}`, table(["End", ...fields], rows, ifEmpty));
    });
  const unsent = Object.entries(status.unsent_alerts).map(([name, count]) => [" ", pill(`${name}: ${count} unsent`, count ? "warn" : "good")]);
  const groups = [cards(found.alerts, "Newest alerts of", "It has not fired."), cards(found.variables, "Newest rows of", "No window has closed.")];
  if (!groups.flat().length) return card("Variables and alerts", empty("This job has no variables and no rules."));
  const watermark = status.watermark ? `Every event that arrived before ${time(status.watermark)} is in.` : "No stream is being followed.";
  return [card("", html("p", {}, watermark, unsent)), groups.map((group) => html("div", { class: "pair" }, group))];
}

function shown(value) {
  if (typeof value === "number") return value.toLocaleString("en", { maximumFractionDigits: 3, useGrouping: false });
  if (value?.constructor !== Object) return code(value ?? "–");
  return Object.entries(value).map(([name, inner]) => html("div", {}, html("span", { class: "dim" }, `${name} `), shown(inner)));
}

export async function api() {
  const { paths } = await get("/openapi.json");
  const rows = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { description, parameters = [] }]) => [
      pill(method.toUpperCase(), method === "get" ? "good" : "warn"),
      code(path),
      [
        prose(description),
        parameters.filter((each) => each.in === "query").map((each) => html("div", { class: "dim" }, code(`?${each.name}=`), " ", prose(each.description ?? ""))),
      ],
    ]),
  );
  return card("Routes", table(["", "Path", "What it gives"], rows), html("p", {}, html("a", { href: "/openapi.json" }, "The OpenAPI document")));
}
