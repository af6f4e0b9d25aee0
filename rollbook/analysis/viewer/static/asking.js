import { address, ask, badge, el, number, pause, problem, results } from "./parts.js";

const EXAMPLE =
  "SELECT group_id, task_id, policy_version, response, finish_reason, reward\nFROM experiences ORDER BY id DESC LIMIT 20";

export async function doctor(place) {
  const [note, list] = [el("p"), el("div")];
  place.append(note, list);
  for (let again = true, running = true; running && place.isConnected; again = false) {
    const now = await ask("doctor", { again });
    const serious = now.findings.filter((each) => each.serious);
    const warnings = now.findings.filter((each) => !each.serious);
    const progress = now.running ? `Checking: ${now.checked} of ${now.checks} done. So far` : `${now.checked} checks:`;
    note.replaceChildren(
      now.failure
        ? problem({ message: now.failure })
        : `${progress} ${serious.length} serious, ${warnings.length} warning(s).`,
    );
    if (list.children.length !== now.findings.length) list.replaceChildren(...[...serious, ...warnings].map(finding));
    if ((running = now.running)) await pause(0.5);
  }
}

function finding(own) {
  return el(
    "section",
    { class: "card finding" },
    el("h2", {}, own.serious ? badge("SERIOUS", "bad") : badge("warning", "warn"), " ", own.check),
    el("p", {}, own.summary),
    results(Object.keys(own.examples[0] ?? {}), own.examples.map(Object.values)),
    el("p", {}, el("b", {}, "Helps: "), own.help),
    el("a", { href: address("sql", { query: own.sql }) }, `The SQL that lists all ${number(own.count)}`),
  );
}

// A query that comes in the address waits for a click.
export function sql(place, query) {
  const output = el("div");
  const keydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
  const box = el(
    "textarea",
    { rows: 6, spellcheck: "false", "aria-label": "SQL", keydown },
    query.get("query") ?? EXAMPLE,
  );
  async function run() {
    history.replaceState(null, "", address("sql", { query: box.value }));
    output.replaceChildren(el("p", { class: "quiet" }, "Running…"));
    try {
      const body = JSON.stringify({ query: box.value });
      const found = await ask("sql", {}, { method: "POST", headers: { "Content-Type": "application/json" }, body });
      const count = found.more
        ? `The first ${found.rows.length} rows; \`rollbook sql\` gives all.`
        : `${found.rows.length} row(s).`;
      output.replaceChildren(el("p", { class: "quiet" }, count), results(found.columns, found.rows));
    } catch (error) {
      output.replaceChildren(problem(error));
    }
  }
  const hint = " Ctrl+Enter. One SELECT over experiences, training_log, metrics or failures.";
  place.append(box, el("p", {}, el("button", { click: run }, "Run"), el("span", { class: "quiet" }, hint)), output);
}
