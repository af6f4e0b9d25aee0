import { comparePage } from "./compare.js";
import { currentRun, el, errorBox, fetchApi, sleep } from "./components.js";
import { doctorPage } from "./doctor.js";
import { groupPage } from "./group.js";
import { groupsPage } from "./groups.js";
import { overviewPage } from "./overview.js";
import { servedPage } from "./served.js";
import { sqlPage } from "./sql.js";
import { difficultyPage, taskPage } from "./tasks.js";

const PAGES = {
  overview: overviewPage,
  groups: groupsPage,
  group: groupPage,
  tasks: difficultyPage,
  task: taskPage,
  served: servedPage,
  doctor: doctorPage,
  sql: sqlPage,
  compare: comparePage,
};
const KEPT_PAGES = ["groups", "group", "task", "sql"]; // The others follow the run, so they are drawn afresh.
const MAX_VISITS = 20;

const tabs = [...document.querySelectorAll("nav a")];
const visits = []; // The pages that were shown, newest first, with their scroll positions.
let runName = currentRun;
let cameFromTab = false;

function parseHash(hash) {
  const [, name, query] = hash.match(/^#?([^?]*)\??(.*)$/s);
  return [Object.hasOwn(PAGES, name) ? name : "overview", new URLSearchParams(query)];
}

// Notes where the user is on the current page, and points its tab back to that state.
function leavePage() {
  if (!visits.length) return;
  const { name, page } = visits[0];
  const scrollers = [document.scrollingElement, ...page.querySelectorAll(".scroll")];
  visits[0].positions = scrollers.map((node) => [node, node.scrollLeft, node.scrollTop]);
  const tab = tabs.find((tab) => parseHash(tab.hash)[0] === name);
  if (tab && page.dataset.hash) tab.setAttribute("href", page.dataset.hash);
}

// Each page gets an element of its own, and stops polling once that element is removed from the document.
async function route() {
  leavePage();
  const [name, query] = parseHash(location.hash);
  const isReturn = history.state === "visited" || cameFromTab;
  const earlier = isReturn && visits.find((visit) => visit.page.dataset.hash === location.hash);
  const isKept = earlier && KEPT_PAGES.includes(name);
  const page = isKept ? earlier.page : el("div", { "data-hash": location.hash });
  visits.unshift({ name, page });
  visits.splice(MAX_VISITS);
  cameFromTab = false;
  history.replaceState("visited", "");
  document.querySelector("main").replaceChildren(page);
  document.title = [runName, query.get("id") ?? name, "Rollbook"].filter(Boolean).join(" · ");
  for (const tab of tabs) tab.classList.toggle("current", parseHash(tab.hash)[0] === name);
  scrollTo(0, 0);
  try {
    if (!isKept) await PAGES[name](page, query, isReturn);
  } catch (error) {
    page.append(errorBox(error));
  }
  if (earlier && page.isConnected) for (const [node, left, top] of earlier.positions) node.scrollTo(left, top);
}

async function copyLink({ currentTarget: button }) {
  button.textContent = await navigator.clipboard.writeText(location.href).then(
    () => "Copied",
    () => "Cannot copy",
  );
  await sleep(1.5);
  button.textContent = "Copy link";
}

function offerRuns(runs) {
  const menu = document.querySelector("nav select");
  menu.append(...runs.map((run) => el("option", { value: run, selected: run === runName }, run)));
  menu.addEventListener("change", () => {
    sessionStorage.setItem("focusRunMenu", "yes");
    location.search = new URLSearchParams({ run: menu.value });
  });
  menu.hidden = tabs.at(-1).hidden = false;
  if (sessionStorage.getItem("focusRunMenu")) menu.focus();
  sessionStorage.removeItem("focusRunMenu");
  if (!location.hash && !currentRun) history.replaceState(null, "", "#compare");
}

history.scrollRestoration = "manual";
for (const tab of tabs) tab.addEventListener("click", () => (cameFromTab = tab.hash !== location.hash));
document.querySelector("nav button").addEventListener("click", copyLink);
const { runs } = await fetchApi("runs").catch(() => ({ runs: [] })); // If this fails, so does the page, which says why.
runName ||= runs[0];
if (runs.length > 1) offerRuns(runs);
addEventListener("hashchange", route);
route();
