import { html } from "./dom.js";
import { ago, time } from "./format.js";
import { card, choice, code, empty, field, note, pair, pill, prose, search, table } from "./parts.js";
import { END, keyText } from "./rows.js";
import { get, redraw } from "./server.js";

const VERDICTS = {
  different: ["The stored row is wrong", "bad"],
  missing: ["The row is missing from the table", "bad"],
  extra: ["The table should not have this row", "bad"],
  failed: ["A step fails on this row", "bad"],
  unchecked: ["Not checked", "warn"],
};

// An explanation builds the row again, so it is asked for once and then shown with its age.
let asked = null;
addEventListener("hashchange", () => (asked = null));

export async function explain({ query }) {
  const tables = await get("/tables"), name = query.table ?? Object.keys(tables)[0];
  const hint = (name) => tables[name]?.key.map((each) => (each === END ? "the time, or none for the latest" : each)).join("|");
  const onchange = ({ target }) => (target.form.key.placeholder = hint(target.value));
  const asking = card("Why is this row as it is?", search("Explain", "explain", {},
    choice("Table", "table", Object.keys(tables), name, { onchange }),
    field("Key", "key", { value: query.key, placeholder: hint(document.querySelector("select")?.value ?? name) }),
  ));
  const isKeyless = query.table && String(tables[name]?.key) === END;
  if (query.key == null && !isKeyless) return [asking, card("", empty("Give a row's key to see its source rows and each step's output."))];
  if (!asked) {
    const ours = (asked = { time: Date.now() });
    ask(name, tables[name], query.key ?? "").then((found) => (ours.found = found), (error) => (ours.problem = error.message)).then(redraw);
  }
  if (asked.found) return [asking, answer(asked.found, asked.time)];
  return [asking, card("", asked.problem ? note("bad", prose(asked.problem)) : empty("Working it out…"))];
}

async function ask(name, schema, key) {
  const fields = key ? key.replace(/\\./g, "").split("|").length : 0;
  if (schema?.key.at(-1) === END && fields === schema.key.length - 1) key = keyText(schema, await get(`/variables/${name}/latest`, { key }));
  return get(`/tables/${encodeURIComponent(name)}/explain/${encodeURIComponent(key)}`);
}

const readable = (key) => key.replace(/end_ms=(\d+)$/, (_, ms) => `ended ${time(Number(ms))}`);

function answer(found, workedOut) {
  const names = Object.keys({ ...found.stored, ...found.expected }).sort();
  const right = [names.length ? "The stored row is right" : "There is no row, which is right", "good"];
  const [verdict, tone] = VERDICTS[found.verdict] ?? (found.caveats.length ? ["It agrees with the mirrors, but may be wrong", "warn"] : right);
  const cell = (text) => (text == null ? html("span", { class: "dim" }, "no cell") : code(text));
  const isUnknown = ["failed", "unchecked"].includes(found.verdict);
  const cells = names.map((name) => {
    const differs = !isUnknown && found.stored[name] !== found.expected[name];
    const expected = differs ? cell(found.expected[name]) : html("span", { class: "dim tight" }, isUnknown ? "–" : "the same");
    return [name, html("span", { class: differs ? "bad" : "" }, cell(found.stored[name])), expected];
  });
  const rows = found.rows.map((row) => [
    [`${row.source} ${row.key}`, html("div", { class: "dim" }, row.version)],
    row.record ? code(row.record) : html("span", { class: "dim" }, "no row"),
  ]);
  return [
    card(`${found.table} ${readable(found.key)}`,
      note("", pill(verdict, tone), html("span", { class: "dim" }, ` as of ${ago(workedOut, Date.now())}`)),
      found.caveats.map((text) => note("warn", prose(text))),
      found.notes.map((text) => note("", prose(text))),
    ),
    pair(
      card("Cells", table(["Cell", "Stored", "Expected"], cells, "No row is stored, and none is expected.")),
      card("Source rows", table(["Row and version", "Values"], rows, "It reads no source row directly.")),
    ),
    found.stories.filter(({ steps, error }) => steps.length || error).map(story),
  ];
}

function story({ source, key, steps, error }) {
  const values = (named, isNamed) =>
    Object.entries(named).map(([name, each]) =>
      html("div", {}, isNamed && `${name} = `, each.length ? each.map((value) => [code(JSON.stringify(value)), " "]) : pill("dropped", "warn")),
    );
  const rows = steps.filter(({ inputs }) => Object.values(inputs).every((each) => each.length)).map((step) => {
    const isFormula = ["formula", "rule"].includes(step.use);
    const given = isFormula ? values(step.inputs, true) : html("span", { class: "dim" }, `${step.use}(${Object.keys(step.inputs).join(", ")})`);
    return [step.step, given, values(step.outputs, isFormula || Object.keys(step.outputs).length > 1)];
  });
  return card(`Steps for ${source} ${readable(key)}`, table(["Step", "Input", "Output"], rows, "No step ran."), error && note("bad", error));
}
