import { address, badge, el, ending, fate, link, number, paged, reward, row, sameReward, table } from "./parts.js";

const KINDS = ["trained", "ready", "leased", "dropped", "eval", "cut_off", "failed"];

export async function groups(place, query) {
  const filters = Object.fromEntries(["kind", "text", "where"].map((name) => [name, query.get(name) ?? ""]));
  const option = (value) =>
    el("option", { value, selected: value === filters.kind }, value.replace("_", " ") || "any record");
  const field = (name, placeholder) =>
    el("input", { name, placeholder, "aria-label": placeholder, value: filters[name] });
  const submit = (event) => {
    event.preventDefault();
    location.hash = address("groups", new FormData(form));
  };
  const form = el(
    "form",
    { submit },
    el("select", { name: "kind", "aria-label": "Kind of record", change: submit }, ["", ...KINDS].map(option)),
    field("text", "Text in the id, prompt or reply"),
    field("where", "SQL condition, such as reward < 0"),
    el("button", {}, "Filter"),
  );
  const list = table(["group", "task", "version", "state", "records", "mean reward", "range", "prompt"], []);
  place.append(form, list);
  await paged(place, "groups", filters, (group) =>
    list
      .querySelector("tbody")
      .append(
        row([
          link("group", group.id),
          link("task", group.task_id),
          number(group.policy_version),
          fate(group),
          [number(group.records), " ", group.cut_off > 0 && badge(`${group.cut_off} CUT OFF`, "bad")],
          number(group.reward),
          !sameReward(group.least, group.most) && `${number(group.least)} to ${number(group.most)}`,
          el("div", { class: "line" }, group.prompt),
        ]),
      ),
  );
}

export async function task(place, query) {
  const [prompt, list] = [el("div", { class: "text prompt" }), el("div")];
  place.append(el("h1", {}, `Task ${query.get("id")}`), prompt, list);
  const reply = (record) =>
    el(
      "article",
      { class: record.truncate_status ? "card cut" : "card" },
      el(
        "header",
        {},
        el("b", {}, reward(record.reward)),
        record.turn > 0 && badge(`turn ${record.turn}`),
        ending(record),
      ),
      el(
        "div",
        { class: "text" },
        record.response || el("span", { class: "quiet" }, `${record.response_tokens} token(s), no text`),
      ),
    );
  await paged(place, "task", { id: query.get("id") }, (group) => {
    prompt.textContent ||= group.prompt;
    const version = group.policy_version === null ? "No version" : `Version ${number(group.policy_version)}`;
    const rest = group.records - group.replies.length;
    const figures = `mean ${reward(group.reward)}${rest ? `; ${number(rest)} more records in the group` : ""}`;
    list.append(
      el(
        "h2",
        {},
        version,
        " ",
        link("group", group.id),
        " ",
        fate(group),
        " ",
        el("span", { class: "quiet" }, figures),
      ),
      el("div", { class: "replies" }, group.replies.map(reply)),
    );
  });
}
