// Follows Airflow's light or dark mode, works the buttons, and keeps a live page up to date.
function followTheme() {
  if (window.parent === window) return;
  try {
    const dark = window.parent.document.documentElement.classList.contains("dark");
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
  } catch {} // framed by another site, which we may not read
}

// Airflow's address names only the tab. So the tab's page is noted after its "#", for a reload and for a copied link.
function keepPlace() {
  const frame = window.frameElement; // null unless this is a tab
  if (!frame) return;
  const { location: outer, history } = window.parent;
  const namesAnotherPage = () => outer.hash.startsWith("#?") && outer.hash.slice(1) !== location.search;
  const follow = () => namesAnotherPage() && location.replace(outer.hash.slice(1));
  if (!frame.dataset.opened && namesAnotherPage()) {
    follow();
  } else {
    history.replaceState(history.state, "", outer.pathname + outer.search + (location.search && `#${location.search}`));
  }
  frame.dataset.opened = "yes";
  window.parent.addEventListener("hashchange", follow); // a link is pasted while the tab is open
  addEventListener("pagehide", () => window.parent.removeEventListener("hashchange", follow));
}

function filterSamples() {
  const wanted = document.getElementById("show")?.value ?? "";
  for (const sample of document.querySelectorAll("[data-tags]")) {
    sample.hidden = wanted !== "" && !sample.dataset.tags.split(" ").includes(wanted);
  }
}

const REFRESH_MS = 3000;
const lastDrawn = new Map(); // each section's HTML as the server sent it, by id

function sectionsOf(page) {
  return [...page.querySelectorAll("main > section")];
}

function sectionIds(page) {
  return sectionsOf(page).map((section) => section.id).join(" ");
}

function renew(shown, fresh) {
  // Leave alone what the reader has opened or is choosing from.
  const inUse = shown.querySelector("details[open]:not([data-first]), select:focus");
  if (inUse || lastDrawn.get(fresh.id) === fresh.innerHTML) return;
  lastDrawn.set(fresh.id, fresh.innerHTML);
  const choice = shown.querySelector("select")?.value;
  const select = fresh.querySelector("select");
  shown.replaceWith(fresh);
  if (choice && select) select.value = choice;
}

async function refresh() {
  if (document.hidden) return;
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (sectionsOf(page).length === 0) throw new Error("This is not one of our pages."); // such as a login form
  if (sectionIds(page) !== sectionIds(document)) {
    location.reload(); // it has become another kind of page
    return;
  }
  for (const fresh of sectionsOf(page)) renew(document.getElementById(fresh.id), fresh);
  document.body.dataset.live = page.body.dataset.live ?? "";
  filterSamples();
}

// Returns why Airflow refused the action, or null if it was done.
async function send(action) {
  try {
    // Another site can't send a header of its choosing, so this one shows that the request is ours.
    const response = await fetch(location.pathname, { method: "POST", headers: { "X-Tracemill-Action": action } });
    if (response.ok) return null;
    const { detail } = await response.json();
    if (detail) return detail;
  } catch {} // no answer, or none from Airflow
  return "Airflow is out of reach.";
}

async function steer(button) {
  button.disabled = true;
  const why = await send(button.dataset.action);
  const refusal = document.getElementById("refusal");
  refusal.hidden = why === null;
  refusal.textContent = why === null ? "" : `That was not done. ${why}`;
  button.disabled = false;
  button.closest("details").open = false;
  await refresh();
}

async function copy(button) {
  const text = button.dataset.copy || (window.frameElement ? window.parent : window).location.href;
  const title = button.textContent;
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = title), 1500);
  } catch { // there is no clipboard over plain HTTP
    const field = Object.assign(document.createElement("input"), { value: text, readOnly: true });
    button.replaceWith(field);
    field.select();
  }
}

async function keepFresh() {
  const stale = document.getElementById("stale");
  try {
    await refresh();
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
  if (document.body.dataset.live) setTimeout(keepFresh, REFRESH_MS);
}

keepPlace();
followTheme();
setInterval(followTheme, 500);
document.addEventListener("change", filterSamples);
document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-action]")) steer(target);
  if (target.matches("[data-copy]")) copy(target);
});
if (document.body.dataset.live) setTimeout(keepFresh, REFRESH_MS);
