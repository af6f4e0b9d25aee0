import {
  badge, el, finishBadge, formatNumber, formatReward, link, pageUrl, pagedList, row, sameReward, stateBadge, table,
} from "./components.js";

const KINDS = ["trained", "ready", "leased", "dropped", "eval", "truncated", "failed"];

export async function groupsPage(page, query) {
  const filters = Object.fromEntries(["kind", "text", "where"].map((name) => [name, query.get(name) ?? ""]));
  const option = (value) =>
    el("option", { value, selected: value === filters.kind }, value || "any record");
  const field = (name, placeholder) =>
    el("input", { name, placeholder, "aria-label": placeholder, value: filters[name] });
  const submit = (event) => {
    event.preventDefault();
    location.hash = pageUrl("groups", new FormData(form));
  };
  const form = el(
    "form",
    { submit },
    el("select", { name: "kind", "aria-label": "Kind of record", change: submit }, ["", ...KINDS].map(option)),
    field("text", "Text in the id, prompt or response"),
    field("where", "SQL condition, such as reward < 0"),
    el("button", {}, "Filter"),
  );
  const list = table(["group", "task", "version", "state", "records", "mean reward", "range", "prompt"], []);
  page.append(form, list);
  await pagedList(page, "groups", filters, (group) =>
    list
      .querySelector("tbody")
      .append(
        row([
          link("group", group.id),
          link("task", group.task_id),
          formatNumber(group.policy_version),
          stateBadge(group),
          [formatNumber(group.records), " ", group.truncated > 0 && badge(`${group.truncated} TRUNCATED`, "bad")],
          formatNumber(group.reward),
          !sameReward(group.min_reward, group.max_reward) &&
            `${formatNumber(group.min_reward)} to ${formatNumber(group.max_reward)}`,
          el("div", { class: "line" }, group.prompt),
        ]),
      ),
  );
}

export async function taskPage(page, query) {
  const prompt = el("div", { class: "text prompt" });
  const list = el("div");
  page.append(el("h1", {}, `Task ${query.get("id")}`), prompt, list);
  const responseCard = (record) =>
    el(
      "article",
      { class: record.truncate_status ? "card truncated" : "card" },
      el(
        "header",
        {},
        el("b", {}, formatReward(record.reward)),
        record.turn > 0 && badge(`turn ${record.turn}`),
        finishBadge(record),
      ),
      el(
        "div",
        { class: "text" },
        record.response || el("span", { class: "quiet" }, `${record.response_tokens} token(s), no text`),
      ),
    );
  await pagedList(page, "task", { id: query.get("id") }, (group) => {
    prompt.textContent ||= group.prompt;
    const version = group.policy_version === null ? "No version" : `Version ${formatNumber(group.policy_version)}`;
    const notShown = group.records - group.responses.length;
    const more = notShown ? `; ${formatNumber(notShown)} more records in the group` : "";
    const summary = `mean ${formatReward(group.reward)}${more}`;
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
        el("span", { class: "quiet" }, summary),
      ),
      el("div", { class: "responses" }, group.responses.map(responseCard)),
    );
  });
}
