import { address, ask, badge, el, number, pause, problem, svg } from "./parts.js";

const EVERY = 2; // seconds
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [320, 150, 48, 310, 8, 130];

export async function overview(place, query) {
  const [trouble, facts, charts] = [el("div"), el("div"), el("div", { class: "charts" })];
  const more = [...query].filter(([name]) => name === "metric");
  const chooser = el("select", {
    "aria-label": "Add a metric",
    change: () => (location.hash = address("overview", [...more, ["metric", chooser.value]])),
  });
  place.append(trouble, facts, charts, chooser);
  let drawn;
  while (place.isConnected) {
    try {
      const now = await ask("overview", more);
      trouble.replaceChildren();
      facts.replaceChildren(standing(now));
      if (drawn !== (drawn = JSON.stringify(now.curves))) {
        const all = Object.entries(now.curves).map(([name, points]) => chart(name, points));
        charts.replaceChildren(...(all.length ? all : [el("p", { class: "quiet" }, "There are no metrics yet.")]));
      }
      const others = now.metrics.filter((name) => !Object.hasOwn(now.curves, name));
      if (chooser.length !== others.length + 1)
        chooser.replaceChildren(el("option", {}, "Add a metric…"), ...others.map((name) => el("option", {}, name)));
    } catch (error) {
      trouble.replaceChildren(problem(error));
    }
    await pause(EVERY);
  }
}

function standing({ run, status }) {
  const listed = (values) =>
    Object.entries(values)
      .filter(([, value]) => value !== null)
      .map(([name, value]) => el("div", {}, el("b", {}, number(value)), ` ${name.replace("outside_", "outside ")}`));
  const card = (title, lines) =>
    el("section", { class: "card" }, el("h3", {}, title), lines.length ? lines : el("div", { class: "quiet" }, "none"));
  const worker = (each) => el("div", {}, el("b", {}, each.role), ` ${each.pid}: ${each.alive ? each.doing : "dead"}`);
  const tone = { running: "good", halted: "bad" }[status.state];
  const step = `step ${number(status.step)}${status.steps ? ` of ${number(status.steps)}` : ""}`;
  return el(
    "div",
    {},
    el("h1", {}, run, " ", el("span", { class: "quiet" }, step), " ", badge(status.state, tone)),
    status.halted && problem({ message: status.halted }),
    el(
      "div",
      { class: "facts" },
      card("Groups", listed(Object.fromEntries(Object.entries(status.groups).filter(([, count]) => count)))),
      card("Dropped groups", listed(status.drops)),
      card("Versions", listed(status.versions)),
      card("Tokens a second", listed(status.tokens_per_second)),
      card("Workers", status.workers.map(worker)),
    ),
  );
}

// A point is [step, mean, least, greatest].
function chart(name, points) {
  const [first, last] = [points[0], points.at(-1)];
  const [low, high] = [Math.min(...points.map((p) => p[2])), Math.max(...points.map((p) => p[3]))];
  const along = (value, from, to) => (to > from ? (value - from) / (to - from) : 0.5);
  const x = (point) => LEFT + (RIGHT - LEFT) * along(point[0], first[0], last[0]);
  const y = (value) => BOTTOM - (BOTTOM - TOP) * along(value, low, high);
  const line = (field) => points.map((point) => `${x(point)},${y(point[field])}`);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const [reading, dot] = [el("span", { class: "quiet" }), svg("circle", { r: 3 })];
  const read = (point) => {
    reading.textContent = `step ${number(point[0])}: ${number(point[1])}`;
    dot.setAttribute("cx", x(point));
    dot.setAttribute("cy", y(point[1]));
  };
  const follow = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const away = (point) => Math.abs(x(point) - ((event.clientX - box.left) / box.width) * WIDTH);
    read(points.reduce((best, point) => (away(point) < away(best) ? point : best)));
  };
  read(last);
  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": name,
      pointermove: follow,
      pointerleave: () => read(last),
    },
    (high > low ? [low, (low + high) / 2, high] : [low]).map((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      label(number(value, 2), LEFT - 6, y(value) + 3, "end"),
    ]),
    label(number(first[0]), x(first), HEIGHT - 4, "start"),
    last !== first && label(number(last[0]), RIGHT, HEIGHT - 4, "end"),
    svg("polygon", { points: [...line(2), ...line(3).reverse()].join(" ") }),
    svg("polyline", { points: line(1).join(" ") }),
    dot,
  );
  return el("figure", { class: "card" }, el("figcaption", {}, el("b", {}, name), reading), drawing);
}
