import { el, errorBox } from "./components.js";
import { doctorPage, sqlPage } from "./doctor_and_sql.js";
import { groupPage } from "./group.js";
import { groupsPage, taskPage } from "./lists.js";
import { overviewPage } from "./overview.js";

const PAGES = {
  overview: overviewPage,
  groups: groupsPage,
  group: groupPage,
  task: taskPage,
  doctor: doctorPage,
  sql: sqlPage,
};

// Each page gets an element of its own, and stops polling once that element is removed from the document.
async function route() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const current = Object.hasOwn(PAGES, name) ? name : "overview";
  const page = el("div", { id: current });
  document.querySelector("main").replaceChildren(page);
  for (const tab of document.querySelectorAll("nav a")) tab.classList.toggle("current", tab.hash === `#${current}`);
  try {
    await PAGES[current](page, new URLSearchParams(query));
  } catch (error) {
    page.append(errorBox(error));
  }
}

addEventListener("hashchange", route);
route();
