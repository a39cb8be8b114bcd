import { action, locked, reporting } from "./control.js";
import { html } from "./dom.js";
import { counted } from "./format.js";
import { PAGE_ROWS, button, card, code, dim, keyed, moment, note, offsetOf, pager, row, table, tight } from "./parts.js";
import { get, save } from "./server.js";

const MOST_COUNTED = 10000;
const LOSS = "What it holds never reaches the tables, until a dump reads it again.";

export async function letters({ status, server, control, query }) {
  const found = await get("/dead-letters", { offset: offsetOf(query), limit: PAGE_ROWS }), count = status.dead_letters;
  const lines = found.map((each) => {
    const whole = () => reporting(async () => save(`${each.id}.json`, JSON.stringify(await get(`/dead-letters/${each.id}`))));
    return keyed(each.id, [
      [each.time ? moment(each.time, status.time) : dim("not known"), tight(code(each.id))],
      [html("div", { class: "long" }, each.step && `${each.step}: `, each.error), dim(each.place)],
      [code(each.record ?? "–"), each.is_cut && note("warn", "Cut at 2,000 characters. ", button("Download it whole", whole, { class: "quiet" }))],
      control && action("Drop", "/dead-letters/drop", { id: each.id }, `Drop ${each.id}? ${LOSS}`, { class: "quiet" }),
    ]);
  });
  const actions = () => row(
    action("Replay all", "/dead-letters/replay"),
    action("Drop all", "/dead-letters/drop", { id: "all" }, `Drop every dead letter? ${LOSS}`, { class: "danger" }),
    dim("Replay them once their cause is mended. Those that still fail stay."),
  );
  return card([`${count >= MOST_COUNTED ? "At least " : ""}${counted(count, "dead letter")}`, count > 1 && ", the newest first"],
    count > 0 && (control ? actions() : locked(server)),
    table(["Failed", "Error and place", "Record", ""], lines, "No record has been passed by."),
    pager("letters", query, count),
  );
}
