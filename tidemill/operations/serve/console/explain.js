import { card, code, empty, get, html, pill, prose, table } from "./dom.js";

const VERDICTS = {
  different: ["The stored row is wrong", "bad"],
  missing: ["The row is missing from the table", "bad"],
  extra: ["The table should not have this row", "bad"],
  failed: ["A step fails on this row", "bad"],
  unchecked: ["Not checked", "warn"],
};

export const link = (name, key) => `/#explain?${new URLSearchParams({ table: name, key })}`;

export async function explain(_, query) {
  const tables = await get("/tables");
  const choice = html("select", { "aria-label": "Table" }, Object.keys(tables).map((name) => html("option", {}, name)));
  const key = html("input", { "aria-label": "Key", required: "", value: query.get("key") ?? "" });
  choice.value = query.get("table") ?? choice.value;
  (choice.onchange = () => (key.placeholder = tables[choice.value]?.key.join("|") ?? ""))();
  const form = html("form", {}, choice, key, html("button", {}, "Explain"));
  form.onsubmit = (event) => {
    event.preventDefault();
    history.pushState(null, "", link(choice.value, key.value));
    dispatchEvent(new Event("hashchange"));
  };
  const asking = card("Why is this row as it is?", form);
  if (!query.has("key")) return [asking, card("", empty("Give a row's key to see its source rows and each step's output."))];
  try {
    const [name, text] = [query.get("table"), query.get("key")].map(encodeURIComponent);
    return [asking, answer(await get(`/tables/${name}/explain/${text}`))];
  } catch (error) {
    return [asking, card("", html("p", { class: "bad" }, error.message))];
  }
}

function answer(found) {
  const names = Object.keys({ ...found.stored, ...found.expected }).sort();
  const [verdict, tone] = VERDICTS[found.verdict] ?? [names.length ? "The stored row is right" : "There is no row, which is right", "good"];
  const cell = (text) => (text == null ? html("span", { class: "dim" }, "no cell") : code(text));
  const isUnknown = ["failed", "unchecked"].includes(found.verdict);
  const cells = names.map((name) => {
    const differs = !isUnknown && found.stored[name] !== found.expected[name];
    const expected = differs ? cell(found.expected[name]) : html("span", { class: "dim" }, isUnknown ? "–" : "the same");
    return [name, html("span", { class: differs ? "bad" : "" }, cell(found.stored[name])), expected];
  });
  const rows = found.rows.map((row) => [
    [`${row.source} ${row.key}`, html("div", { class: "dim tight" }, row.version)],
    row.record ? code(row.record) : html("span", { class: "dim" }, "no row"),
  ]);
  return [
    card(`${found.table} ${found.key}`, html("p", {}, pill(verdict, tone)), found.notes.map((note) => html("p", {}, prose(note)))),
    html("div", { class: "pair" },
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
  return card(`Steps for ${source} ${key}`, table(["Step", "Input", "Output"], rows, "No step ran."), error && html("p", { class: "bad" }, error));
}
