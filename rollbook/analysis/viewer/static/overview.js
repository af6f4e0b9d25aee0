import { barChart, metricChart } from "./charts.js";
import { badge, el, errorBox, fetchApi, formatNumber, pageUrl, quiet, setAddress, sleep } from "./components.js";

const REFRESH_SECONDS = 2;

export async function overviewPage(page, query) {
  const [header, timeline] = [el("div"), el("div", { class: "charts wide" })];
  const drawHeader = whenChanged(header, (summary) => [statusHeader(summary)]);
  const drawTimeline = whenChanged(timeline, timelineCharts);
  const curves = liveCurves(page, "overview", query, [{}], ([overview]) => {
    drawHeader({ run: overview.run, status: overview.status, waiting: overview.waiting });
    drawTimeline(overview.timeline);
  });
  page.append(header, curves.element, timeline);
  await curves.ready;
}

// Plots the metrics of the runs that `requests` name, until the page is left.
export function liveCurves(page, pageName, query, requests, onUpdate = () => {}) {
  const [errors, charts] = [el("div"), el("div", { class: "charts" })];
  const chooser = el("select", { "aria-label": "Metric" });
  const drawChoices = whenChanged(chooser, (names) =>
    names.map((name) => el("option", { selected: name === chooser.value }, name)),
  );
  const drawCharts = whenChanged(charts, (overviews) => {
    const names = new Set(overviews.flatMap((overview) => Object.keys(overview.curves)));
    return names.size ? [...names].map((name) => metricChart(name, overviews)) : [quiet("There are no metrics yet.")];
  });
  let latest = 0;
  async function refresh() {
    const number = ++latest;
    const metrics = query.getAll("metric").map((name) => ["metric", name]);
    try {
      const overviews = await Promise.all(
        requests.map((run) => fetchApi("overview", [...Object.entries(run), ...metrics])),
      );
      if (number !== latest) return;
      errors.replaceChildren();
      drawCharts(
        overviews.map(({ run, stride, curves, status }) => ({ run, stride, curves, status: { step: status.step } })),
      );
      drawChoices([...new Set(overviews.flatMap((overview) => overview.metrics))].sort());
      onUpdate(overviews);
    } catch (error) {
      if (number === latest) errors.replaceChildren(errorBox(error));
    }
  }
  function addMetric(event) {
    event.preventDefault();
    if (chooser.value && !query.getAll("metric").includes(chooser.value)) query.append("metric", chooser.value);
    setAddress(page, pageUrl(pageName, query));
    refresh();
  }
  async function keepRefreshing() {
    for (await sleep(REFRESH_SECONDS); page.isConnected; await sleep(REFRESH_SECONDS)) await refresh();
  }
  const note = requests.length === 1 && quiet("Dashed lines mark evaluations.");
  const form = el("form", { class: "actions", submit: addMetric }, chooser, el("button", {}, "Add chart"), note);
  return { element: el("div", {}, errors, charts, form), ready: refresh().then(() => void keepRefreshing()) };
}

// Redrawing would close an open menu and clear selected text, so it happens only when the data has changed.
function whenChanged(parent, draw) {
  let drawn;
  return (data) => {
    if (drawn !== (drawn = JSON.stringify(data))) parent.replaceChildren(...draw(data));
  };
}

// The trainer and the explorers work at the same time unless the run is in lockstep, so each has its own chart.
function timelineCharts(timeline) {
  const chart = (title, parts, first, second) => {
    const heights = (step) => [step[first], step[second], Math.max(0, step.total - step[first] - step[second])];
    return barChart(
      title,
      parts,
      timeline.map((step) => [step.step, heights(step)]),
      { xName: "step", unit: " s" },
    );
  };
  const charts = [
    ["The trainer's seconds in each step", ["training", "publishing weights", "waiting and other"], "train", "publish"],
    [
      "The explorer's seconds in each step",
      ["generating", "loading weights", "evaluating, scoring and waiting"],
      "generate",
      "load_weights",
    ],
  ];
  return charts.filter(([, , part]) => timeline.some((step) => step[part] > 0)).map((options) => chart(...options));
}

function statusHeader({ run, status, waiting }) {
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
      card(el("a", { href: pageUrl("groups", { kind: "dropped" }) }, "Whole groups dropped"), valueLines(status.drops)),
      card("Versions", valueLines(status.versions)),
      card("Tokens per second", valueLines(status.tokens_per_second)),
      waiting > 0 &&
        card("Served episodes", [el("a", { href: "#served" }, `${formatNumber(waiting)} wait for a reward`)]),
      card("Workers", status.workers.map(workerLine)),
    ),
  );
}
