import { svg } from "./dom.js";
import { time } from "./format.js";
import { empty } from "./parts.js";

const HEIGHT = 150, LEFT = 56, TOP = 10, BOTTOM = HEIGHT - 20, DAY_MS = 86400000;

// A line is {points: [[time, value]], tone, isThreshold}. It breaks at a null, and at a longer gap
// than `gap`. A mark is {at, title}.
export function chart({ label, start, end, gap, lines, marks = [], format }) {
  const values = lines.flatMap(({ points }) => points.map(([, value]) => value)).filter(Number.isFinite);
  if (!values.length) return empty("Nothing to chart.");
  const width = innerWidth < 700 ? 350 : 700, low = 0 - ceiling(-Math.min(0, ...values)), high = ceiling(Math.max(...values)) || (low ? 0 : 1);
  const x = (at) => LEFT + ((at - start) / (end - start || 1)) * (width - LEFT - 6);
  const y = (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP);

  const grid = [low, (low + high) / 2, high].map((value) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${width}` }),
    svg("text", { class: "small", x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const clock = (at) => time(at).slice(...(end - start > DAY_MS / 2 ? [5, 16] : [11, 19]));
  const axis = [[start, "start", ""], [(start + end) / 2, "middle", ""], [end, "end", " UTC"]].map(([at, anchor, zone]) =>
    svg("text", { class: "small", x: x(at), y: HEIGHT - 3, "text-anchor": anchor }, clock(at) + zone),
  );
  const drawn = lines.flatMap(({ points, tone, isThreshold }) =>
    runs(points, isThreshold ? Infinity : gap).map((run) => {
      const d = `M${run.map(([at, value]) => `${x(at)} ${y(value)}`).join("L")}`;
      const area = !isThreshold && svg("path", { class: "area", d: `${d}V${y(0)}H${x(run[0][0])}Z` });
      const dot = run.length === 1 && svg("circle", { cx: x(run[0][0]), cy: y(run[0][1]), r: 3, fill: "currentColor" });
      return svg("g", { class: tone }, area, dot, svg("path", { class: isThreshold ? "line threshold" : "line", d }));
    }),
  );
  const flags = marks.map(({ at, title }) =>
    svg("path", { class: "alert bad", d: `M${x(at)} ${BOTTOM}V${TOP}l-4 -7h8l-4 7` }, svg("title", {}, title)),
  );
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label }, grid, axis, drawn, flags);
}

function ceiling(value) {
  if (value <= 0) return 0;
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].map((step) => step * power).find((round) => round >= value);
}

function runs(points, gap) {
  const found = [];
  points.forEach(([at, value], index) => {
    const before = points[index - 1];
    if (!Number.isFinite(value)) return;
    if (!Number.isFinite(before?.[1]) || at - before[0] > gap) found.push([]);
    found.at(-1).push([at, value]);
  });
  return found;
}
