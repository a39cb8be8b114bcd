// What `tidemill plan` has found.

import { html } from "./dom.js";
import { counted, time, whole } from "./format.js";
import { code, dim, note, table, tight } from "./parts.js";
import { END } from "./rows.js";

export function plan({ tables, unplanned, dropped, failures, steps }, schemas) {
  const isChanged = ({ added, removed, changed }) => added.count || removed.count || changed;
  const same = Object.keys(tables).filter((name) => !isChanged(tables[name]));
  return [
    Object.entries(tables).filter(([, each]) => isChanged(each)).map(([name, each]) => ofTable(name, each, schemas[name])),
    same.length > 0 && note("dim", `No row would change in ${same.join(", ")}.`),
    Object.entries(unplanned).map(([name, reason]) => note("warn", `${name} was not worked out, since ${reason}.`)),
    dropped.map((name) => note("warn", `${name} would no longer be written.`)),
    failures.count > 0 && [note("bad", `${counted(failures.count, "record")} would fail.`), failures.examples.slice(0, 5).map(({ after }) => note("", code(after)))],
    note("dim", `Publishing would: ${steps.join("; ") || "do nothing"}.`),
  ];
}

function ofTable(name, { rows, added, removed, changed, columns, is_rule }, schema) {
  const [more, fewer] = is_rule ? ["would have fired", "would not have fired"] : ["would be added", "would be removed"];
  // A table that the store lacks is a new variable or rule, and so has an end too.
  const key = (row) => {
    const [, by, end] = ((!schema || schema.key.at(-1) === END) && row.match(/^(?:(.*)\|)?(\d{13})$/s)) || [];
    return end ? [by && [code(by), " "], tight(dim(time(Number(end))))] : code(row);
  };
  const lines = [
    ...added.examples.map(({ row }) => [key(row), html("span", { class: "good" }, more)]),
    ...removed.examples.map(({ row }) => [key(row), html("span", { class: "warn" }, fewer)]),
    ...Object.entries(columns).filter(() => !is_rule).flatMap(([column, { examples }]) =>
      examples.slice(0, 5).map(({ row, before, after }) => [key(row), [`${column}: `, code(before ?? "none"), " → ", code(after ?? "none")]])),
  ];
  return html("details", { open: is_rule, "data-key": name },
    html("summary", {}, code(name), ` has ${counted(rows, is_rule ? "alert" : "row")}: ${whole(added.count)} more ${more}, ${whole(removed.count)} ${fewer}, ${is_rule ? `${whole(rows - removed.count)} would have fired all the same` : `${whole(changed)} would change`}.`),
    lines.length > 0 && table(["Some of them", "Change"], lines),
  );
}
