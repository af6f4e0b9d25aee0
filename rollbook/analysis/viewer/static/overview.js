import { badge, el, errorBox, fetchApi, formatNumber, pageUrl, sleep, svg } from "./components.js";

const REFRESH_SECONDS = 2;
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [320, 150, 48, 310, 8, 130];

export async function overviewPage(page, query) {
  const errors = el("div");
  const header = el("div");
  const charts = el("div", { class: "charts" });
  const extraMetrics = [...query].filter(([name]) => name === "metric");
  const chooser = el("select", {
    "aria-label": "Add a metric",
    change: () => (location.hash = pageUrl("overview", [...extraMetrics, ["metric", chooser.value]])),
  });
  page.append(errors, header, charts, chooser);
  let drawn;
  while (page.isConnected) {
    try {
      const overview = await fetchApi("overview", extraMetrics);
      errors.replaceChildren();
      header.replaceChildren(statusHeader(overview));
      const curves = JSON.stringify(overview.curves);
      if (curves !== drawn) {
        drawn = curves;
        const figures = Object.entries(overview.curves).map(([name, points]) => chart(name, points));
        charts.replaceChildren(...figures);
        if (!figures.length) charts.append(el("p", { class: "quiet" }, "There are no metrics yet."));
      }
      const others = overview.metrics.filter((name) => !Object.hasOwn(overview.curves, name));
      if (chooser.length !== others.length + 1)
        chooser.replaceChildren(el("option", {}, "Add a metric…"), ...others.map((name) => el("option", {}, name)));
    } catch (error) {
      errors.replaceChildren(errorBox(error));
    }
    await sleep(REFRESH_SECONDS);
  }
}

function statusHeader({ run, status }) {
  const valueLines = (values) =>
    Object.entries(values)
      .filter(([, value]) => value !== null)
      .map(([name, value]) =>
        el("div", {}, el("b", {}, formatNumber(value)), ` ${name.replace("outside_", "outside ")}`),
      );
  const card = (title, lines) =>
    el("section", { class: "card" }, el("h3", {}, title), lines.length ? lines : el("div", { class: "quiet" }, "none"));
  const workerLine = (worker) =>
    el("div", {}, el("b", {}, worker.role), ` ${worker.pid}: ${worker.alive ? worker.doing : "dead"}`);
  const tone = { running: "good", halted: "bad" }[status.state];
  const step = `step ${formatNumber(status.step)}${status.steps ? ` of ${formatNumber(status.steps)}` : ""}`;
  return el(
    "div",
    {},
    el("h1", {}, run, " ", el("span", { class: "quiet" }, step), " ", badge(status.state, tone)),
    status.halted && errorBox({ message: status.halted }),
    el(
      "div",
      { class: "status" },
      card("Groups", valueLines(Object.fromEntries(Object.entries(status.groups).filter(([, count]) => count)))),
      card("Dropped groups", valueLines(status.drops)),
      card("Versions", valueLines(status.versions)),
      card("Tokens per second", valueLines(status.tokens_per_second)),
      card("Workers", status.workers.map(workerLine)),
    ),
  );
}

// A point is [step, mean, minimum, maximum].
function chart(name, points) {
  const [first, last] = [points[0], points.at(-1)];
  const [low, high] = [Math.min(...points.map((p) => p[2])), Math.max(...points.map((p) => p[3]))];
  const fraction = (value, from, to) => (to > from ? (value - from) / (to - from) : 0.5);
  const x = (point) => LEFT + (RIGHT - LEFT) * fraction(point[0], first[0], last[0]);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * fraction(value, low, high);
  const line = (field) => points.map((point) => `${x(point)},${y(point[field])}`);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const readout = el("span", { class: "quiet" });
  const dot = svg("circle", { r: 3 });
  const highlight = (point) => {
    readout.textContent = `step ${formatNumber(point[0])}: ${formatNumber(point[1])}`;
    dot.setAttribute("cx", x(point));
    dot.setAttribute("cy", y(point[1]));
  };
  const followPointer = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point) - ((event.clientX - box.left) / box.width) * WIDTH);
    highlight(points.reduce((best, point) => (distance(point) < distance(best) ? point : best)));
  };
  highlight(last);
  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": name,
      pointermove: followPointer,
      pointerleave: () => highlight(last),
    },
    (high > low ? [low, (low + high) / 2, high] : [low]).map((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      label(formatNumber(value, 2), LEFT - 6, y(value) + 3, "end"),
    ]),
    label(formatNumber(first[0]), x(first), HEIGHT - 4, "start"),
    last !== first && label(formatNumber(last[0]), RIGHT, HEIGHT - 4, "end"),
    svg("polygon", { points: [...line(2), ...line(3).reverse()].join(" ") }),
    svg("polyline", { points: line(1).join(" ") }),
    dot,
  );
  return el("figure", { class: "card" }, el("figcaption", {}, el("b", {}, name), readout), drawing);
}
