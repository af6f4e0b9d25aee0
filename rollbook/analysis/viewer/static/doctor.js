import { badge, el, errorBox, fetchApi, formatNumber, pageUrl, queryTable, sleep } from "./components.js";

export async function doctorPage(page) {
  const [note, list, others] = [el("p"), el("div"), el("div")];
  page.append(note, list, others);
  for (let again = true, running = true; running && page.isConnected; again = false) {
    const job = await fetchApi("doctor", { again });
    const findings = job.results.map((result) => result.finding).filter(Boolean);
    const serious = findings.filter((finding) => finding.serious);
    const warnings = findings.filter((finding) => !finding.serious);
    const passed = job.results.filter((result) => !result.finding && !result.lacks);
    const skipped = job.results.filter((result) => result.lacks);
    const checked = job.results.length - skipped.length;
    const counts = `${serious.length} serious, ${warnings.length} warning(s).`;
    if (job.failure) note.replaceChildren(errorBox({ message: job.failure }));
    else if (job.running)
      note.replaceChildren(`Checking: ${job.results.length} of ${job.checks} done. So far ${counts}`);
    else if (checked) note.replaceChildren(`${checked} checks: ${counts}`);
    else note.replaceChildren("Nothing was checked, because the run has stored no episodes or steps.");
    if (list.children.length !== findings.length) list.replaceChildren(...[...serious, ...warnings].map(findingCard));
    others.replaceChildren(
      el(
        "p",
        {},
        passed.length > 0 && "Passed: ",
        passed.map(({ check }) => [badge(check, "good"), " "]),
      ),
      el(
        "p",
        {},
        skipped.length > 0 && "Not checked: ",
        skipped.map(({ check, lacks }) => [badge(`${check}: no ${lacks}`), " "]),
      ),
    );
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
    el(
      "a",
      { href: pageUrl("sql", { query: finding.sql }) },
      `Open the SQL that finds these ${formatNumber(finding.count)}`,
    ),
  );
}
