import { barChart } from "./charts.js";
import {
  answerBlock,
  badge,
  collapsible,
  dropExplanation,
  el,
  failureCard,
  fetchApi,
  finishBadge,
  formatNumber,
  formatPercent,
  formatReward,
  link,
  pagedList,
  quiet,
  referenceAnswer,
  stateBadge,
  table,
  textBlock,
} from "./components.js";
import { episodeBadges } from "./groups.js";

export async function taskPage(page, query) {
  const id = query.get("id");
  const task = await fetchApi("task", { id });
  const [prompt, list] = [textBlock("", "prompt"), el("div")];
  const rows = task.rows.map((row) => [
    referenceAnswer(row.answer),
    collapsible(`its row in the dataset ${row.source} (${row.split})`, row.data),
  ]);
  const visits = task.history.map((visit, index) => [
    String(index),
    formatNumber(visit.policy_version),
    formatNumber(visit.mean_reward),
  ]);
  const history = el(
    "details",
    { open: visits.length <= 10 && "" },
    el("summary", {}, `${visits.length} finished visit(s) in training`),
    table(["visit", "version", "mean reward before operators"], visits),
  );
  page.append(
    el(
      "div",
      {},
      el("h1", {}, `Task ${id}`),
      prompt,
      rows,
      visits.length > 0 && history,
      task.failures.map(failureCard),
      list,
    ),
  );
  await pagedList(page, "task_groups", { id }, (group) => {
    prompt.textContent ||= group.prompt;
    const version = group.policy_version === null ? "No version" : `Version ${formatNumber(group.policy_version)}`;
    const shown = group.shown.length < group.episodes ? `; ${group.shown.length} are shown` : "";
    const summary = group.scored
      ? `mean ${formatReward(group.reward)} over ${group.scored} episode(s)${shown}`
      : "no reward";
    list.append(
      el(
        "h2",
        {},
        version,
        " ",
        link("group", group.id),
        " ",
        stateBadge(group),
        " ",
        quiet(summary),
        episodeBadges(group),
      ),
      el("div", {}, dropExplanation(group)),
      el(
        "div",
        { class: "responses" },
        group.shown.map((episode) => episodeCard(episode, group)),
      ),
    );
  });
  prompt.textContent ||= task.rows[0]?.prompt ?? "";
}

function episodeCard(episode, group) {
  const dropped = episode.dropped_turns < episode.turns ? `${episode.dropped_turns} turn(s) dropped` : "dropped";
  return el(
    "article",
    { class: episode.truncate_status ? "card truncated" : "card" },
    el(
      "header",
      {},
      el("b", {}, formatReward(episode.reward)),
      episode.turns > 1 && badge(`last of ${episode.turns} turns`),
      finishBadge(episode),
      episode.dropped_by && badge(`${dropped} by ${episode.dropped_by}`, "warn"),
    ),
    episode.thinking || episode.answer ? answerBlock(episode) : quiet(`${episode.response_tokens} token(s), no text`),
    episode.dropped_by !== group.dropped_by && dropExplanation(episode),
  );
}

export async function difficultyPage(page) {
  const report = await fetchApi("difficulty");
  page.append(el("h1", {}, "How hard the tasks are"));
  if (!report.visits) return page.append(el("p", {}, quiet("No training task has been visited yet.")));
  const visits = `${report.is_whole_run ? "All" : "The latest"} ${formatNumber(report.visits)} visits`;
  const scope = `${visits}, to ${formatNumber(report.tasks)} tasks.`;
  const rateTable = (heading, entries, name) =>
    table(
      [heading, "visits", "pass rate", "in the latest visit"],
      entries.map((entry) => [
        name(entry.name),
        formatNumber(entry.visits),
        formatPercent(entry.pass_rate),
        formatPercent(entry.latest),
      ]),
    );
  const histogram = report.histogram.map((count, bin) => [(100 * bin) / (report.histogram.length - 1), [count]]);
  const outcomes = report.periods.map(({ version, some = 0, all = 0, none = 0 }) => [version, [some, all, none]]);
  const listedCohorts =
    report.cohorts.length < report.cohort_count
      ? `, the ${report.cohorts.length} most visited of ${report.cohort_count}`
      : "";
  page.append(
    el(
      "div",
      {},
      el(
        "p",
        {},
        quiet(
          `${scope} An episode passes with a reward of at least ${formatNumber(report.pass_reward)}, before operators.`,
        ),
      ),
      el(
        "div",
        { class: "charts wide" },
        barChart("Tasks by pass rate, in percent", ["tasks"], histogram, { xName: "pass rate near", isCount: true }),
        barChart("Visits by policy version", ["some episodes pass", "all pass", "none passes"], outcomes, {
          xName: "from version",
          isCount: true,
        }),
      ),
      report.cohorts.length > 0 && [
        el("h2", {}, `The curriculum's cohorts${listedCohorts}`),
        rateTable("cohort", report.cohorts, String),
      ],
      el("h2", {}, `The ${report.hardest.length} hardest tasks`),
      rateTable("task", report.hardest, (id) => link("task", id)),
    ),
  );
}
