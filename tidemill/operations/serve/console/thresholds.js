// Floating thresholds: for one key or all, each from a time on.

import { act } from "./control.js";
import { card, choice, code, dim, empty, field, form, moment, note, prose, table } from "./parts.js";
import { byFields, keyText } from "./rows.js";
import { get } from "./server.js";

const SHOWN = 50;

export async function thresholds(tables, status) {
  const rules = Object.keys(tables).filter((name) => tables[name].has_threshold);
  if (!rules.length) return card("Thresholds by key", empty(prose("No rule uses `threshold` in its `when`.")));
  const found = await Promise.all(rules.map((rule) => get(`/rules/${rule}/thresholds`, { limit: SHOWN })));
  const lines = rules.flatMap((rule, at) => found[at].map((each) => {
    const by = byFields(tables[rule]), key = each[by[0]] == null ? "every key" : code(keyText(tables[rule], each, by));
    return [code(rule), key, each.time ? moment(each.time, status.time) : "the start", each.threshold ?? dim("ends")];
  }));
  const set = ({ threshold, ...values }) => act("/thresholds", { ...values, threshold: threshold === "" ? null : Number(threshold) });
  return card("Thresholds by key",
    table(["Rule", "Key", "From", "Threshold"], lines, "Every key has its rule's own."),
    found.some((each) => each.length === SHOWN) && note("dim", `The first ${SHOWN} of each rule are shown.`),
    form("Set", set,
      choice("Rule", "rule", rules),
      field("Key", "key", { placeholder: "empty for all" }),
      field("Threshold", "threshold", { type: "number", step: "any", placeholder: "empty to end one" }),
      field("From", "time", { value: "now", required: true }),
    ),
  );
}
