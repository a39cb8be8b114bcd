import { empty, svg } from "./dom.js";

const WIDTH = 700, HEIGHT = 140, LEFT = 56, TOP = 8, BOTTOM = HEIGHT - 20;
const GAP_MS = 15000;

// Each series is {field, tone}. A line breaks where it has no value, or the store was away.
export function chart(samples, series, format) {
  const values = samples.flatMap((sample) => series.map(({ field }) => sample[field])).filter((value) => value != null);
  if (!values.length) return empty("Nothing to chart yet.");
  const end = samples.at(-1).time, start = Math.min(samples[0].time, end - 60000);
  const top = ceiling(Math.max(...values));
  const x = (at) => LEFT + ((at - start) / (end - start)) * (WIDTH - LEFT - 2);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);

  const grid = [0, top / 2, top].map((value) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${WIDTH}` }),
    svg("text", { class: "small", x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const clock = [[start, "start"], [(start + end) / 2, "middle"], [end, "end"]].map(([at, anchor]) =>
    svg("text", { class: "small", x: x(at), y: HEIGHT - 3, "text-anchor": anchor }, new Date(at).toLocaleTimeString("en-GB")),
  );
  const lines = series.flatMap(({ field, tone }) =>
    runs(samples, field).map((run) => {
      const d = "M" + run.map((sample) => `${x(sample.time)} ${y(sample[field])}`).join("L");
      return svg("g", { class: tone },
        svg("path", { class: "area", d: `${d}V${BOTTOM}H${x(run[0].time)}Z` }),
        svg("path", { class: "line", d }),
      );
    }),
  );
  return svg("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" }, grid, clock, lines);
}

function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 4, 6, 10].map((step) => step * power).find((round) => round >= value);
}

function runs(samples, field) {
  const found = [];
  samples.forEach((sample, at) => {
    const before = samples[at - 1];
    if (sample[field] == null) return;
    if (before?.[field] == null || sample.time - before.time > GAP_MS) found.push([]);
    found.at(-1).push(sample);
  });
  return found;
}
