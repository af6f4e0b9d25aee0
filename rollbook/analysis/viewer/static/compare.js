import {
  answerBlock,
  badge,
  el,
  errorBox,
  fetchApi,
  formatNumber,
  formatReward,
  pageUrl,
  quiet,
  referenceAnswer,
  replaceContent,
  setAddress,
  table,
  textBlock,
} from "./components.js";
import { liveCurves } from "./overview.js";

export async function comparePage(page, query) {
  const { runs, configured, settings } = await fetchApi("runs");
  const results = el("div");
  const menu = (name, chosen) =>
    el(
      "select",
      { name, "aria-label": `The ${name} run`, change: () => form.requestSubmit() },
      runs.map((run) => el("option", { value: run, selected: run === (query.get(name) ?? chosen) }, run)),
    );
  const choices = () => [...new FormData(form)].filter(([, value]) => value !== "");
  function submit(event) {
    event.preventDefault();
    query.delete("step");
    for (const [name, value] of choices()) query.set(name, value);
    setAddress(page, pageUrl("compare", query));
    compareHeldOut(replaceContent(results), choices());
  }
  const step = el("input", {
    name: "step",
    type: "number",
    min: 0,
    placeholder: "last",
    value: query.get("step") ?? "",
  });
  const form = el(
    "form",
    { submit },
    el("label", {}, "A", menu("first", runs[0])),
    el("label", {}, "B", menu("second", runs[1])),
    el("label", {}, "step", step),
    el("button", {}, "Compare"),
  );
  const curves = liveCurves(
    page,
    "compare",
    query,
    runs.map((run) => ({ run })),
  );
  page.append(
    el("h1", {}, `${runs.length} runs`),
    curves.element,
    el("h2", {}, "Settings that differ"),
    configured.length > 1 ? settingsTable(configured, settings) : "",
    el("p", {}, configured.length < runs.length && quiet("A buffer without a run folder has no settings to compare.")),
    el("h2", {}, "Held-out tasks"),
    form,
    results,
  );
  await Promise.all([curves.ready, compareHeldOut(replaceContent(results), choices())]);
}

function settingsTable(runs, settings) {
  const rows = Object.entries(settings).map(([key, values]) => [
    key,
    ...values.map((value) => (value ? textBlock(value) : quiet("not set"))),
  ]);
  return rows.length ? table(["key", ...runs], rows) : quiet("The settings are the same.");
}

async function compareHeldOut(output, choices) {
  output.append(quiet("Comparing…"));
  try {
    const { runs, held_out: heldOut } = await fetchApi("compare", choices);
    const missing = quiet("Held-out tasks cannot be compared until both runs have an evaluation.");
    output.replaceChildren(heldOut ? el("div", {}, summary(runs, heldOut), disagreements(runs, heldOut)) : missing);
  } catch (error) {
    output.replaceChildren(errorBox(error));
  }
}

function summary(runs, heldOut) {
  const { tasks, steps, reward, solved, unpaired, episodes, difference, interval } = heldOut;
  const rows = runs.map((run, side) => [
    run,
    formatNumber(steps[side]),
    formatNumber(reward[side]),
    `${formatNumber(solved[side])}, with a reward of at least ${formatNumber(heldOut.pass_reward[side])}`,
    formatNumber(episodes[side].total),
    formatNumber(episodes[side].truncated),
    episodes[side].failed ? badge(formatNumber(episodes[side].failed), "bad") : "0",
    formatNumber(unpaired[side]),
  ]);
  const signed = (value) => (value > 0 ? "+" : "") + formatNumber(value, 3);
  const verdict = interval && (interval[0] <= 0 && interval[1] >= 0 ? "includes" : "excludes");
  const uncertainty = interval
    ? `Its 95% paired interval is ${interval.map(signed).join(" to ")}, which ${verdict} 0.`
    : "There is no interval, because it is the same on every task.";
  return [
    el(
      "p",
      {},
      `The runs have ${formatNumber(tasks)} task(s) in common. `,
      tasks > 0 && `B − A is ${signed(difference)}. ${uncertainty}`,
    ),
    table(["run", "step", "mean reward", "solved", "episodes", "truncated", "failed or no reward", "left out"], rows),
    el(
      "p",
      {},
      quiet(
        "An episode without a reward counts as the evaluation's lowest reward. ",
        "A task is left out if the other run lacks it or words it differently.",
      ),
    ),
  ];
}

function disagreements(runs, { solved_only: counts, examples }) {
  const episodeCard = (episode, side) => {
    const href = `?${new URLSearchParams({ run: runs[side] })}${pageUrl("group", { id: episode.group_id })}`;
    const ending = badge(episode.ending, episode.ending === "stop" ? "" : "bad");
    const header = el("header", {}, el("a", { href }, runs[side]), el("b", {}, formatReward(episode.reward)), ending);
    return el("article", { class: "card" }, header, answerBlock(episode));
  };
  const taskSection = (task) => [
    el("h3", {}, `Task ${task.task_id}`),
    textBlock(task.prompt, "prompt"),
    referenceAnswer(task.answer),
    el("div", { class: "responses" }, task.episodes.map(episodeCard)),
  ];
  return examples.map((tasks, side) => [
    el(
      "h2",
      {},
      `Only ${runs[side]} solves ${formatNumber(counts[side])} task(s) `,
      tasks.length < counts[side] &&
        quiet(`These are the first ${tasks.length}. \`rollbook compare --tasks\` lists more.`),
    ),
    tasks.map(taskSection),
  ]);
}
