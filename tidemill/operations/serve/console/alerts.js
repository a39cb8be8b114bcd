// Each rule's alerts, and its silences.

import { keyField, timeFields } from "./browse.js";
import { act, action, locked } from "./control.js";
import { html } from "./dom.js";
import { ago, counted, time } from "./format.js";
import { PAGE_ROWS, address, card, code, empty, field, form, keyed, moment, note, offsetOf, pager, pill, prose, row, search, table } from "./parts.js";
import { byFields, escaped, rows } from "./rows.js";
import { get, orProblem } from "./server.js";

const OLD_COUNT_MS = 6000;

export async function alerts({ status, server, control, query }) {
  const tables = await get("/tables"), rules = Object.keys(tables).filter((name) => tables[name].kind === "rule");
  if (!rules.length) return card("Alerts", empty("This job has no rules."));
  const rule = query.rule ?? rules[0], { starts, since, until } = query;
  const found = await orProblem(get(`/rules/${encodeURIComponent(rule)}/alerts`, { starts, since, until, offset: offsetOf(query), limit: PAGE_ROWS }));
  const schema = tables[rule], placeholder = schema && byFields(schema).join("|");
  const unsent = Object.entries(status.unsent_alerts).map(([name, count]) => pill(`${name}: ${count} unsent`, count ? "warn" : "good"));
  return [
    card("Rules",
      html("div", { class: "tabs" }, rules.map((name) => html("a", { href: address("alerts", { rule: name }), "aria-current": name === rule && "true" }, name))),
      search("Search", "alerts", { rule }, keyField(schema, query), timeFields(query)),
      row(html("span", { class: "dim" }, status.watermark ? `Every event that arrived before ${time(status.watermark)} is in.` : "No stream is being followed."), unsent),
    ),
    found.problem ? card("", note("bad", prose(found.problem))) : list(rule, schema, found, query, status),
    card("Silences", silences(status, tables, control), control ? silencing(rule, placeholder) : locked(server)),
  ];
}

function list(rule, schema, found, query, status) {
  const isFiltered = query.starts || query.since || query.until;
  return card([`${found.is_whole ? "" : "At least "}${counted(found.count, "alert")} of ${rule}, the newest first`],
    found.counted < status.time - OLD_COUNT_MS && note("warn", `Counted ${ago(found.counted, status.time)}. Of those since, the newest 100 are in.`),
    !found.is_whole && note("warn", "There are too many to list by time, so some are missing here. Search by key."),
    rows(rule, schema, found.rows, isFiltered ? "None matches." : "It has not fired."),
    pager("alerts", query, found.count),
  );
}

function silences(status, tables, control) {
  const lines = status.silences.map(({ rule, key, until, who }) => {
    const text = Object.values(key).map(escaped).join("|");
    const end = control && tables[rule] && action("End", "/silence", { rule, key: text, span: "0" }, null, { class: "quiet" });
    return keyed(`${rule} ${text}`, [code(rule), Object.keys(key).length ? code(text) : "every key", moment(until, status.time), who, end]);
  });
  return table(["Rule", "Key", "Until", "By", ""], lines, "Nothing is silenced.");
}

const silencing = (rule, placeholder) => [
  form(`Silence ${rule}`, (values) => act("/silence", { rule, ...values }),
    placeholder && field("Only this key", "key", { placeholder: `${placeholder}, or empty for all` }),
    field("For", "span", { value: "1h", required: true }),
  ),
  note("dim", "Its alerts are still listed here. No receiver gets them, then or later."),
];
