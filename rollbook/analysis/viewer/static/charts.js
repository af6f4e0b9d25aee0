// Line charts of metrics, and stacked bar charts.

import { el, formatNumber, svg } from "./components.js";

const [WIDTH, HEIGHT, TOP, BOTTOM, RIGHT_MARGIN, CHARACTER_WIDTH] = [320, 150, 8, 130, 16, 6.6];
const COLORS = 8; // the classes c0 to c7 in style.css
const MAX_EVALUATION_MARKS = 40;
// These metrics count events, and are logged only in steps that have some.
const COUNTS =
  /^(dropped|code_edit|replay)\/|^operator\/.*\/(dropped|masked|changed)$|\/(skipped_updates|preemptions)$/;

const color = (index) => `c${index % COLORS}`;
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best));
const keyLine = (index, text) => el("div", {}, el("span", { class: color(index) }, "■ "), text);

// Returns distinct round values that cover the range. A range that is no wider than rounding gets a single value.
export function ticks(low, high, minimumGap = 0) {
  if (high - low <= 1e-11 * Math.abs(high)) return [Number(high.toPrecision(12))];
  const rough = Math.max((high - low) / 4, minimumGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * gap).toPrecision(14)));
}

// Draws the axes, the marks that `draw` returns, and a readout that `describe` fills for the x under the pointer.
function figure(title, { xs, xRange, yRange, wholeY, width = WIDTH, draw, describe }) {
  const yTicks = ticks(...yRange, wholeY ? 1 : 0);
  const yLabels = yTicks.map((value) => formatNumber(value, 14));
  const left = 10 + CHARACTER_WIDTH * Math.max(3, ...yLabels.map((text) => text.length));
  const right = width - RIGHT_MARGIN;
  const scale = (low, high, from, to) => (value) =>
    from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
  const [x, y] = [scale(...xRange, left, right), scale(yTicks[0], yTicks.at(-1), BOTTOM, TOP)];
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const readout = el("output");
  const cursor = svg("line", { class: "cursor", y1: TOP, y2: BOTTOM, visibility: "hidden" });
  function show(value) {
    readout.replaceChildren(...[describe(value)].flat());
    cursor.setAttribute("visibility", value === undefined ? "hidden" : "visible");
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(value ?? xs[0]));
  }
  function followPointer(event) {
    const box = event.currentTarget.getBoundingClientRect();
    show(nearest(xs, (value) => Math.abs(x(value) - ((event.clientX - box.left) / box.width) * width)));
  }
  show();
  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${HEIGHT}`,
      role: "img",
      "aria-label": title,
      pointermove: followPointer,
      pointerleave: () => show(),
    },
    yTicks.map((value, index) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(yLabels[index], left - 6, y(value) + 3, "end"),
    ]),
    ticks(...xRange, 1)
      .filter((value) => value >= xRange[0] && value <= xRange[1])
      .map((value) => label(formatNumber(value), x(value), HEIGHT - 4, "middle")),
    draw(x, y),
    cursor,
  );
  return el("figure", { class: "card" }, el("figcaption", {}, el("b", {}, title)), drawing, readout);
}

// Draws one metric of each run. A point is [step, mean, minimum, maximum, number of values], over `stride` steps.
export function metricChart(name, overviews) {
  const isCount = COUNTS.test(name);
  const isEvaluation = name.startsWith("eval/");
  const series = overviews
    .map(({ run, stride, curves }, index) => ({ run, stride, index, points: curves[name] ?? [] }))
    .filter(({ points }) => points.length);
  const height = ([, mean, , , count]) => (isCount ? mean * count : mean);
  const points = series.flatMap((line) => line.points);
  const xs = points.map(([step]) => step);
  const evaluationCurve = overviews[0].curves["eval/reward"] ?? overviews[0].curves["eval/loss"] ?? [];
  const evaluations = overviews.length === 1 && !isEvaluation ? evaluationCurve : [];

  const drawSeries = ({ points, stride, index }, x, y) => {
    const dot = (point) => svg("circle", { cx: x(point[0]), cy: y(height(point)), r: isEvaluation ? 3 : 2 });
    const stem = (point) =>
      svg("rect", {
        x: x(point[0]) - 0.75,
        y: y(height(point)),
        width: 1.5,
        height: Math.abs(y(0) - y(height(point))),
      });
    if (isCount) return svg("g", { class: color(index) }, points.map(stem), points.map(dot));
    // A line joins only neighbouring steps, so that it claims nothing about steps that logged no value.
    const segments = [];
    points.forEach((point, position) => {
      const follows =
        position &&
        (isEvaluation || Math.floor(point[0] / stride) - Math.floor(points[position - 1][0] / stride) === 1);
      if (follows) segments.at(-1).push(point);
      else segments.push([point]);
    });
    const drawSegment = (segment) => {
      const path = (field) => segment.map((point) => `${x(point[0])},${y(point[field])}`);
      return [
        svg("polygon", { points: [...path(2), ...path(3).reverse()].join(" ") }),
        svg("polyline", { points: path(1).join(" ") }),
        (isEvaluation || segment.length === 1) && segment.map(dot),
      ];
    };
    return svg("g", { class: color(index) }, segments.map(drawSegment));
  };
  const describeSeries = ({ run, points, index }, step) => {
    const point = step === undefined ? points.at(-1) : nearest(points, (other) => Math.abs(other[0] - step));
    const steps = point[4] > 1 ? `${isCount ? "sum" : "mean"} of ${point[4]} values to step` : "step";
    const text = `${steps} ${formatNumber(point[0])}: ${formatNumber(height(point))}`;
    return overviews.length > 1 ? keyLine(index, `${run}, ${text}`) : text;
  };
  return figure(name, {
    xs,
    xRange: extent([0, ...xs, ...overviews.map(({ status }) => status.step)]),
    yRange: extent(isCount ? [0, ...points.map(height)] : points.flatMap((point) => [point[2], point[3]])),
    wholeY: isCount,
    draw: (x, y) => [
      evaluations.length <= MAX_EVALUATION_MARKS &&
        evaluations.map(([step]) =>
          svg("line", { class: "evaluation", x1: x(step), x2: x(step), y1: TOP, y2: BOTTOM }),
        ),
      series.map((line) => drawSeries(line, x, y)),
    ],
    describe: (step) => series.map((line) => describeSeries(line, step)),
  });
}

// A bar is [x, the height of each part]. Without the pointer, the readout gives the parts' means or sums over all bars.
export function barChart(title, parts, bars, { xName, unit = "", isCount = false }) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const xs = bars.map(([position]) => position);
  const spacing = xs.length > 1 ? Math.min(...xs.slice(1).map((value, index) => value - xs[index])) : 1;
  const gap = xs.length > 2 ? Math.max(spacing, Math.min(xs[1] - xs[0], xs[2] - xs[1])) : spacing;
  const drawBar = ([position, heights], x, y) =>
    heights.map((height, index) => {
      const base = sum(heights.slice(0, index));
      const [left, right] = [x(position - 0.42 * gap), x(position + 0.42 * gap)];
      return svg("rect", {
        class: color(index),
        x: left,
        width: right - left,
        y: y(base + height),
        height: y(base) - y(base + height),
      });
    });
  function describe(position) {
    const chosen = bars.filter((bar) => position === undefined || bar[0] === position);
    const heading =
      position === undefined ? (isCount ? "in all" : `mean per ${xName}`) : `${xName} ${formatNumber(position)}`;
    const value = (index) => sum(chosen.map((bar) => bar[1][index])) / (isCount ? 1 : chosen.length);
    const shown = (index) => formatNumber(Number(value(index).toPrecision(isCount ? 12 : 3)));
    return [el("div", {}, heading), ...parts.map((part, index) => keyLine(index, `${part}: ${shown(index)}${unit}`))];
  }
  return figure(title, {
    xs,
    xRange: [xs[0] - gap / 2, xs.at(-1) + gap / 2],
    yRange: [0, Math.max(...bars.map((bar) => sum(bar[1])))],
    wholeY: isCount,
    width: 2 * WIDTH,
    draw: (x, y) => bars.map((bar) => drawBar(bar, x, y)),
    describe,
  });
}
