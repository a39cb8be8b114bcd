// The pages that are plain lists.

import { html } from "./dom.js";
import { span, whole } from "./format.js";
import { PAGE_ROWS, button, card, code, dim, keyed, link, moment, note, offsetOf, pager, pill, prose, table, tight } from "./parts.js";
import { get, request, save } from "./server.js";

const HEALTH = { true: ["healthy", "good"], false: ["not healthy", "bad"], null: ["unknown", "warn"] };

export async function jobs() {
  const found = await get("/jobs");
  const lines = found.map((each) => keyed(each.job, [
    each.is_served ? link(each.job, "overview") : each.job,
    pill(...HEALTH[each.is_healthy]),
    whole(each.workers),
    tight(span(each.lag_s)),
    whole(each.dead_letters),
    tight(code(each.version || "–")),
    each.problems.length ? each.problems.map((problem) => html("div", { class: "long" }, prose(problem))) : dim("–"),
  ]));
  return card("Jobs in this store",
    table(["Job", "Health", "Workers", "Lag", "Dead letters", "Version", "Problems"], lines),
    found.length > 1 && note("dim", prose("This server shows one job's tables. For another's, run `tidemill serve` on that job.")),
  );
}

export async function history({ status, query }) {
  const { rows, count } = await get("/commands", { offset: offsetOf(query), limit: PAGE_ROWS });
  const lines = rows.map((each) => {
    const tone = { ok: "good", stopped: "warn", "": "dim" }[each.outcome] ?? "bad";
    const counts = Object.entries(each.counts).map(([name, value]) => `${whole(value)} ${name}`).join(", ");
    return keyed(`${each.started} ${each.command}`, [
      moment(each.started, status.time),
      code(`${each.command} ${each.detail}`.trim()),
      [pill(each.outcome.replace("_", " ") || "running, or killed", tone), each.who && each.ended > 0 && tight(dim(` in ${span((each.ended - each.started) / 1000)}`))],
      each.error ? code(each.error) : counts,
      tight(code(each.version)),
      dim(each.who.split(", ").map((part) => [tight(part), " "])),
    ]);
  });
  return card("Releases, dumps and actions, the newest first",
    table(["Began", "What", "Outcome", "Result", "Version", "By"], lines, "Nothing has been run."),
    pager("history", query, count),
  );
}

export async function api() {
  const { json, text } = await request("/openapi.json");
  const lines = Object.entries(json.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { description, parameters = [] }]) => [
      pill(method.toUpperCase(), method === "get" ? "good" : "warn"),
      code(path),
      [
        prose(description),
        parameters.filter((each) => each.in === "query").map((each) => html("div", { class: "dim" }, code(`?${each.name}=`), " ", prose(each.description ?? ""))),
      ],
    ]),
  );
  return card("Routes", table(["", "Path", "What it does"], lines), note("", button("Download the OpenAPI document", () => save("openapi.json", text), { class: "quiet" })));
}
