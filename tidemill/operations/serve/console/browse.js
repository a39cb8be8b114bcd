// Any table by key, and a variable's windows for one key.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { number, time } from "./format.js";
import { PAGE_ROWS, card, code, dim, empty, field, keyed, link, note, offsetOf, pager, pair, prose, row, scanPager, search, table } from "./parts.js";
import { END, byFields, keyText, rows } from "./rows.js";
import { get, orProblem } from "./server.js";

const EARLIER = "as 14:05, 17 Jul 2026 or 2h ago";

export const timeFields = (query) => [
  field("From", "since", { value: query.since, placeholder: EARLIER }),
  field("To", "until", { value: query.until, placeholder: EARLIER }),
];

// Row keys are text, so 10.0.0.1 also finds 10.0.0.19, and before itself.
export function keyField(schema, query) {
  const label = schema?.key.length > 1 ? "Key, or how it begins. A | ends each field" : "Key, or how it begins";
  return field(label, "starts", { value: query.starts, placeholder: schema && byFields(schema).join("|") });
}

export async function browse({ query }) {
  const tables = await get("/tables"), name = query.table;
  if (!Object.hasOwn(tables, name)) return catalog(tables, name);
  const schema = tables[name], isVariable = schema.kind === "variable";
  if (isVariable && (query.key != null || !byFields(schema).length)) return series(name, schema, query);

  const path = isVariable ? `/variables/${name}/keys` : `/tables/${name}/rows`;
  const found = await orProblem(get(path, { starts: query.starts ?? "", after: query.after, limit: PAGE_ROWS }));
  if (isVariable && found.rows && query.starts && !query.after) found.rows = await withExactFirst(name, schema, query.starts, found.rows);
  const toChart = (record) => link("Chart", "browse", { table: name, key: keyText(schema, record, byFields(schema)) });
  const ifEmpty = query.starts ? "No key begins with that." : "It has no rows.";
  return [
    card(`${schema.kind} ${name}`, search("Search", "browse", { table: name }, keyField(schema, query))),
    found.problem ? card("", note("bad", prose(found.problem))) : card(isVariable ? "The latest window of each key" : "Rows, in the order of their keys as text",
      rows(name, schema, found.rows, ifEmpty, isVariable ? toChart : undefined), scanPager("browse", query, found.next)),
  ];
}

async function withExactFirst(name, schema, key, records) {
  const { rows: [exact] = [] } = await orProblem(get(`/variables/${name}/keys`, { starts: `${key}|`, limit: 1 }));
  return exact ? [exact, ...records.filter((each) => keyText(schema, each) !== keyText(schema, exact))] : records;
}

function catalog(tables, asked) {
  const lines = Object.entries(tables).map(([name, { kind, key, fields }]) =>
    keyed(name, [link(name, "browse", { table: name }), kind, code(key.join(", ")), dim(Object.keys(fields).join(", "))]));
  return card("Tables", asked != null && note("bad", `This job has no table named ${asked}.`), table(["Name", "Kind", "Key", "Fields"], lines));
}

async function series(name, schema, query) {
  const { key, since, until } = query, by = byFields(schema);
  const found = await orProblem(get(`/variables/${name}/series`, { key, since, until }));
  const asking = card(`variable ${name}`,
    search("Show", "browse", { table: name }, by.length > 0 && field("Key", "key", { value: key, placeholder: by.join("|") }), timeFields(query)),
    by.length > 0 && row(link("All keys", "browse", { table: name })),
  );
  if (found.problem) return [asking, card("", note("bad", prose(found.problem)))];
  if (!found.latest) return [asking, card("", empty("No window has this key."))];
  const values = Object.keys(schema.fields).filter((each) => !schema.key.includes(each) && /^(int|float|decimal|bool)/.test(schema.fields[each]));
  const earlier = { table: name, key, since: time(Math.max(0, 2 * found.since - found.until)), until: time(found.since) };
  const newest = found.rows.toReversed(), offset = offsetOf(query);
  return [
    asking,
    card("Latest window", rows(name, schema, [found.latest])),
    found.is_cut && card("", note("warn", `There are too many windows to chart, so this ends at ${time(newest[0][END])}. Give a later start for the rest.`)),
    found.rows.length > 0 && pair(values.map((value) => valueChart(value, found, key))),
    card("Windows", note("dim", `From ${time(found.since)} to ${time(found.until)}. `, link("Earlier", "browse", earlier)),
      rows(name, schema, newest.slice(offset, offset + PAGE_ROWS), "None ended in this time."), pager("browse", query, newest.length)),
  ];
}

function valueChart(value, { rows: records, thresholds, alerts, every }, key) {
  const ends = records.map((record) => record[END]), [start, end] = [ends[0] - every, ends.at(-1) + every];
  const ours = thresholds.filter((each) => each.value === value);
  const lines = [
    { tone: "good", points: records.map((record) => [record[END], record[value] == null ? null : Number(record[value])]) },
    ...ours.map(({ points }) => ({ tone: "warn", isThreshold: true, points: [[start, points[0]], ...points.map((point, at) => [ends[at], point]), [end, points.at(-1)]] })),
  ];
  const raised = Object.entries(alerts).filter(([, times]) => times.length);
  // An alert on a missing window may come after the last row.
  const [first, last] = [Math.min, Math.max].map((most) => most(start, end, ...raised.flatMap(([, times]) => times)));
  const marks = raised.flatMap(([rule, times]) => times.map((at) => ({ at, title: `${rule}, ${time(at)}` })));
  return card(value,
    chart({ label: `${value} over time`, start: first, end: last, gap: 1.5 * every, lines, marks, format: number }),
    row(
      ours.map(({ rule, points }) => html("span", { class: "warn" }, `╌ ${rule}: ${points.at(-1) ?? "no threshold"}`)),
      raised.map(([rule, times]) => html("span", { class: "bad" }, "▼ ", link(`${rule}: ${times.length} alerted`, "alerts", { rule, starts: key && `${key}|` }))),
    ),
  );
}
