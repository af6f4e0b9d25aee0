import { badge, el, errorBox, fetchApi, formatNumber, pageUrl, queryTable, sleep } from "./components.js";

const EXAMPLE_QUERY =
  "SELECT group_id, task_id, policy_version, response, finish_reason, reward\nFROM experiences ORDER BY id DESC LIMIT 20";

export async function doctorPage(page) {
  const note = el("p");
  const list = el("div");
  page.append(note, list);
  for (let again = true, running = true; running && page.isConnected; again = false) {
    const job = await fetchApi("doctor", { again });
    const serious = job.findings.filter((finding) => finding.serious);
    const warnings = job.findings.filter((finding) => !finding.serious);
    const progress = job.running ? `Checking: ${job.checked} of ${job.checks} done. So far` : `${job.checked} checks:`;
    note.replaceChildren(
      job.failure
        ? errorBox({ message: job.failure })
        : `${progress} ${serious.length} serious, ${warnings.length} warning(s).`,
    );
    if (list.children.length !== job.findings.length)
      list.replaceChildren(...[...serious, ...warnings].map(findingCard));
    running = job.running;
    if (running) await sleep(0.5);
  }
}

function findingCard(finding) {
  return el(
    "section",
    { class: "card finding" },
    el("h2", {}, finding.serious ? badge("SERIOUS", "bad") : badge("warning", "warn"), " ", finding.check),
    el("p", {}, finding.summary),
    queryTable(Object.keys(finding.examples[0] ?? {}), finding.examples.map(Object.values)),
    el("p", {}, el("b", {}, "Fix: "), finding.help),
    el("a", { href: pageUrl("sql", { query: finding.sql }) }, `The SQL that lists all ${formatNumber(finding.count)}`),
  );
}

// A query in the URL is not run until the user clicks, so that following a link runs nothing.
export function sqlPage(page, query) {
  const output = el("div");
  const keydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
  const box = el(
    "textarea",
    { rows: 6, spellcheck: "false", "aria-label": "SQL", keydown },
    query.get("query") ?? EXAMPLE_QUERY,
  );
  async function run() {
    history.replaceState(null, "", pageUrl("sql", { query: box.value }));
    output.replaceChildren(el("p", { class: "quiet" }, "Running…"));
    try {
      const body = JSON.stringify({ query: box.value });
      const headers = { "Content-Type": "application/json" };
      const result = await fetchApi("sql", {}, { method: "POST", headers, body });
      const count = result.more
        ? `The first ${result.rows.length} rows; \`rollbook sql\` returns all of them.`
        : `${result.rows.length} row(s).`;
      output.replaceChildren(el("p", { class: "quiet" }, count), queryTable(result.columns, result.rows));
    } catch (error) {
      output.replaceChildren(errorBox(error));
    }
  }
  const hint = " Ctrl+Enter runs one SELECT on experiences, training_log, metrics or failures.";
  page.append(box, el("p", {}, el("button", { click: run }, "Run"), el("span", { class: "quiet" }, hint)), output);
}
