// Start, pause and stop the job, rebuild it and verify it.

import { act, action, dumpChoice, duration, locked, outcome, output } from "./control.js";
import { html } from "./dom.js";
import { dump, workers } from "./overview.js";
import { card, choice, dim, empty, form, note, pair, prose, row } from "./parts.js";

export function run({ status, server, control }) {
  if (!control) return card("Run the job", locked(server));
  const starts = (kind) => {
    const names = Object.keys(control.named).filter((name) => control.named[name] === kind);
    const question = (name) => kind === "dump" && `Load the snapshot of ${name}, and build every row from it?`;
    return names.length ? names.map((name) => action(`Start ${name}`, "/start", { name }, question(name))) : dim(prose(`The profile names no \`${kind}s\`.`));
  };
  const rebuild = (values) => act("/rebuild", values, "Build every row again from the mirrors? The stream runs on.");
  const verify = ({ wrong, ...values }) => {
    const repair = wrong === "repair", how = values.dump ? `by a full dump of ${values.dump}` : "from the mirrors";
    act("/verify", { ...values, repair }, repair && `Mend any wrong rows ${how}?`);
  };
  return [
    pair(
      card("Streams",
        row(
          starts("stream"),
          status.pause ? action("Resume", "/resume", {}, null, { "data-key": "pause" }) : action("Pause", "/pause", {}, null, { class: "quiet", "data-key": "pause" }),
          action("Stop streams", "/stop", {}, "End every stream of this job, on every machine?", { class: "danger" }),
        ),
        workers(status),
      ),
      card("Dumps",
        row(starts("dump"), action("Stop the dump", "/stop", { dump: true }, "Stop any dump, rebuild or verify? A dump resumes when it is started again.", { class: "danger" })),
        dump(status) || empty("No dump has reported."),
      ),
      card("Rebuild", note("dim", "Makes every row again from the stored copies of the sources."), form("Rebuild", rebuild, dumpChoice(control, "On the engine of", "this machine"))),
      card("Verify",
        note("dim", "Computes every row again, and compares it with the stored one."),
        form("Verify", verify, dumpChoice(control, "From the input of", "the mirrors"), choice("Wrong rows", "wrong", [["report", "report them"], ["repair", "repair them"]])),
      ),
    ),
    card("Started from this server", control.runs.length ? control.runs.map(listed) : empty("Nothing yet.")),
  ];
}

const listed = (each) =>
  html("details", { "data-key": each.id, class: "run" },
    html("summary", {}, outcome(each), " ", html("code", {}, each.title), " ", duration(each)),
    output(each),
    note("dim", "The whole log is ", html("code", {}, each.log), " on the server."),
  );
