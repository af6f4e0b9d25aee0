import {
  el,
  errorBox,
  fetchApi,
  formatNumber,
  pageUrl,
  queryTable,
  quiet,
  replaceContent,
  request,
  setAddress,
} from "./components.js";

const [ROWS, MAX_ROWS] = [500, 5000]; // as in server.py
const EXAMPLE_QUERY =
  "SELECT group_id, task_id, policy_version, response, finish_reason, reward\n" +
  "FROM experiences ORDER BY id DESC LIMIT 20";

const post = (query) => ({
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify({ query }),
});

// A query in the URL is not run until the user clicks, so that following a link runs nothing. Going back to
// a query whose result a later one has replaced runs it again.
export async function sqlPage(page, parameters, isReturn) {
  const [results, reference] = [el("div"), el("aside", { class: "card" })];
  const keydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run(box.value, ROWS);
  const box = el(
    "textarea",
    { rows: 6, spellcheck: "false", "aria-label": "SQL", keydown },
    parameters.get("query") ?? EXAMPLE_QUERY,
  );
  async function run(query, limit) {
    setAddress(page, pageUrl("sql", { query }));
    const output = replaceContent(results);
    output.append(el("p", {}, quiet("Running…")));
    try {
      const { columns, rows, more } = await fetchApi("sql", { limit }, post(query));
      const count = formatNumber(rows.length);
      const summary = quiet(
        more ? `Only the first ${count} rows are shown. Copies and downloads have them all.` : `${count} row(s).`,
      );
      const showMore = more && limit < MAX_ROWS && el("button", { click: () => run(query, MAX_ROWS) }, "Show more");
      output.replaceChildren(
        el("div", {}, el("p", { class: "actions" }, summary, showMore, exportControls(query))),
        queryTable(columns, rows),
      );
    } catch (error) {
      output.replaceChildren(errorBox(error));
    }
  }
  const runButton = el("button", { click: () => run(box.value, ROWS) }, "Run");
  const editor = el("div", {}, box, el("p", {}, runButton, quiet(" Ctrl+Enter runs one SELECT.")), results);
  page.append(el("div", { class: "sql" }, editor, reference));
  if (isReturn && parameters.has("query")) run(box.value, ROWS);
  reference.append(el("h3", {}, "Views"), ...Object.entries(await fetchApi("views")).map(viewReference));
}

function viewReference([name, [description, columns]]) {
  const entries = Object.entries(columns).map(([column, meaning]) => [el("dt", {}, column), el("dd", {}, meaning)]);
  return el("details", {}, el("summary", {}, name), el("p", {}, description), el("dl", {}, entries));
}

// Each control runs the query again, without the page's limits on rows and text.
function exportControls(query) {
  const status = el("output", { class: "quiet" });
  const control = (label, format, deliver) => {
    async function click() {
      status.replaceChildren("Reading the whole result…");
      try {
        status.replaceChildren(await deliver(await request("download", { format }, post(query)), format));
      } catch (error) {
        status.replaceChildren(errorBox(error));
      }
    }
    return el("button", { click }, label);
  };
  return [
    control("Copy", "tsv", copy),
    control("Download CSV", "csv", save),
    control("Download JSON", "json", save),
    status,
  ];
}

async function copy(response) {
  await navigator.clipboard.writeText(await response.text());
  return "Copied.";
}

async function save(response, format) {
  const href = URL.createObjectURL(await response.blob());
  el("a", { href, download: `result.${format}` }).click();
  URL.revokeObjectURL(href);
  return "Downloaded.";
}
