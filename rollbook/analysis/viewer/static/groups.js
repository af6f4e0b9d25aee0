import {
  badge,
  dropExplanation,
  el,
  errorBox,
  fetchApi,
  formatNumber,
  link,
  markMatches,
  pageUrl,
  pagedList,
  replaceContent,
  row,
  sameReward,
  setAddress,
  stateBadge,
  stepLink,
  table,
} from "./components.js";

const SORTED_GROUPS = 100; // as in group_list.py
const COLUMNS = [
  "group",
  "task",
  "version",
  "step",
  "state",
  "episodes",
  "mean reward",
  "range",
  "largest |advantage|",
  "text",
];
const KINDS = {
  "": "any group",
  trained: "trained",
  ready: "ready",
  leased: "leased",
  dropped: "dropped as a whole",
  partly_dropped: "kept, with dropped responses",
  eval: "eval",
  truncated: "with truncated responses",
  failed: "with failed responses",
};
const ORDERS = {
  "": "newest first",
  step: "earliest step first",
  "-step": "latest step first",
  reward: "lowest reward first",
  "-reward": "highest reward first",
  advantage: "smallest advantage first",
  "-advantage": "largest advantage first",
};

export async function groupsPage(page, query) {
  const results = el("div");
  const value = (name) => query.get(name) ?? "";
  const menu = (name, label, options) =>
    el(
      "select",
      { name, "aria-label": label, change: () => form.requestSubmit() },
      Object.entries(options).map(([key, text]) => el("option", { value: key, selected: key === value(name) }, text)),
    );
  const field = (name, placeholder) =>
    el("input", { name, placeholder, "aria-label": placeholder, value: value(name) });
  const bound = (name, placeholder, step) =>
    el("input", { name, placeholder, step, type: "number", "aria-label": name.replace("_", " "), value: value(name) });
  const range = (name, label, step) =>
    el("label", {}, label, bound(`min_${name}`, "from", step), bound(`max_${name}`, "to", step));
  const filters = () => Object.fromEntries([...new FormData(form)].filter(([, text]) => text !== ""));
  function submit(event) {
    event.preventDefault();
    setAddress(page, pageUrl("groups", filters()));
    listGroups(replaceContent(results), filters());
  }
  const form = el(
    "form",
    { submit },
    menu("kind", "Kind of group", KINDS),
    field("text", "Text in the id, prompt or response"),
    field("where", "SQL condition, such as reward < 0"),
    range("step", "step", 1),
    range("reward", "mean reward", "any"),
    range("advantage", "|advantage|", "any"),
    menu("sort", "Order", ORDERS),
    el("button", {}, "Filter"),
  );
  page.append(form, results);
  await listGroups(replaceContent(results), filters());
}

async function listGroups(output, filters) {
  output.append(table(COLUMNS, []));
  const body = output.querySelector("tbody");
  if (!filters.sort) return pagedList(output, "groups", filters, (group) => body.append(groupRow(group, filters.text)));
  const note = el("p", { class: "quiet" }, "Sorting…");
  output.prepend(note);
  const key = filters.sort.replace("-", "");
  const direction = filters.sort.startsWith("-") ? -1 : 1;
  let best = [];
  // Each request ranks a part of the run, so the list is provisional until the last part has arrived.
  async function rank(before) {
    try {
      do {
        note.textContent = before
          ? `This order is not final: ${formatNumber(before - 1)} older groups remain…`
          : "Sorting…";
        const result = await fetchApi("groups", { ...filters, before });
        best = [...best, ...result.groups].sort((a, b) => direction * (a[key] - b[key])).slice(0, SORTED_GROUPS);
        body.replaceChildren(...best.map((group) => groupRow(group, filters.text)));
        before = result.before;
      } while (before && output.isConnected);
    } catch (error) {
      return note.replaceChildren(errorBox(error));
    }
    const count =
      best.length < SORTED_GROUPS
        ? `${best.length} group(s) in all.`
        : `The first ${SORTED_GROUPS} groups in this order.`;
    if (before) note.append(" ", el("button", { click: () => rank(before) }, "Continue"));
    else note.textContent = `${count} Groups with no ${key} are left out.`;
  }
  await rank(0);
}

export const episodeBadges = (group) => [
  group.truncated > 0 && [" ", badge(`${group.truncated} TRUNCATED`, "bad")],
  group.dropped > 0 && group.state !== "dropped" && [" ", badge(`${group.dropped} dropped`, "warn")],
  group.scored < group.episodes && [" ", badge(`${group.episodes - group.scored} not scored`)],
];

function groupRow(group, text) {
  const search = text ? { text } : {};
  return row([
    markMatches(link("group", group.id, search), text),
    link("task", group.task_id),
    formatNumber(group.policy_version),
    group.steps.map((step, index) => [index > 0 && ", ", stepLink(step)]),
    [stateBadge(group), dropExplanation(group)],
    [formatNumber(group.episodes), episodeBadges(group)],
    formatNumber(group.reward),
    !sameReward(group.min_reward, group.max_reward) &&
      `${formatNumber(group.min_reward)} to ${formatNumber(group.max_reward)}`,
    formatNumber(group.advantage),
    markMatches(el("div", { class: "line" }, group.excerpt), text),
  ]);
}
