// The elements and helpers that the pages share. Only `el` and `svg` create elements, and they insert strings as text
// nodes, so a model's output is never parsed as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export async function fetchApi(route, parameters = {}, options = {}) {
  const response = await fetch(`api/${route}?${new URLSearchParams(parameters)}`, options).catch(() => {
    throw new Error("The viewer is not responding. Is `rollbook view` still running?");
  });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `The viewer refused the request (${response.status}).`);
  return body;
}

export const pageUrl = (page, parameters) => `#${page}?${new URLSearchParams(parameters)}`;
export const link = (page, id) => id && el("a", { href: pageUrl(page, { id }) }, id);
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const errorBox = (error) => el("p", { class: "error", role: "alert" }, error.message);
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export function formatNumber(value, digits = 3) {
  if (typeof value !== "number") return value ?? "–";
  if (Number.isInteger(value) || Math.abs(value) >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

export const formatReward = (value) => (value === null ? "no reward" : `reward ${formatNumber(value)}`);

// Rewards that differ only by rounding are equal, by the same rule as in rollbook/utils/rounding.py.
export function sameReward(first, second) {
  if (typeof first !== "number" || typeof second !== "number") return first === second;
  const size = (Math.abs(first) + Math.abs(second)) / 2;
  return Math.abs(first - second) <= Math.max(1e-12 * (1 + size), Math.min(2.5e-7 * size, 1e-3));
}

export function stateBadge(group) {
  const tone = { trained: "good", dropped: "warn" }[group.state];
  return badge(group.state.replace("_", " ") + (group.dropped_by ? ` by ${group.dropped_by}` : ""), tone);
}

export function finishBadge(record) {
  const cause = record.stop_reason ? `: ${record.stop_reason}` : "";
  if (record.truncate_status === "prompt_truncated") return badge(`PROMPT TOO LONG${cause}`, "bad");
  if (record.truncate_status) return badge(`TRUNCATED${cause}`, "bad");
  return badge(record.finish_reason + cause, record.finish_reason === "stop" ? "" : "bad");
}

export function table(columns, rows) {
  const head = el(
    "tr",
    {},
    columns.map((name) => el("th", {}, name)),
  );
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map(row))));
}

export const row = (cells) =>
  el(
    "tr",
    {},
    cells.map((cell) => el("td", {}, cell)),
  );

// Renders a query's rows as a table, in which group ids and task ids are links.
export function queryTable(columns, rows) {
  const cell = (value, index) => {
    const page = { group_id: "group", task_id: "task" }[columns[index]];
    if (value === null) return el("span", { class: "quiet" }, "NULL");
    if (typeof value === "string")
      return (typeof page === "string" && link(page, value)) || el("div", { class: "text" }, value);
    return Number.isInteger(value) ? String(value) : String(formatNumber(value, 6));
  };
  return table(
    columns,
    rows.map((values) => values.map(cell)),
  );
}

// Loads a list of groups from the server, following its cursor until 20 more groups are shown or the list ends.
export async function pagedList(page, route, parameters, addGroup) {
  const note = el("p", { class: "quiet" });
  page.append(note);
  let total = 0;
  async function load(before) {
    const target = total + 20;
    try {
      do {
        note.textContent = before ? `Searching the ${formatNumber(before - 1)} older groups…` : "Searching…";
        const result = await fetchApi(route, { ...parameters, before });
        result.groups.forEach(addGroup);
        total += result.groups.length;
        before = result.before;
      } while (before && total < target && page.isConnected);
    } catch (error) {
      return note.replaceChildren(errorBox(error));
    }
    const more = el("button", { click: () => load(before) }, "Older groups");
    note.replaceChildren(before ? more : total ? `${formatNumber(total)} group(s) in all.` : "No group matches.");
  }
  await load(0);
}
