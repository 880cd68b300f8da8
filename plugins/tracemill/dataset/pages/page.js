// Follows Airflow's light or dark mode, filters the samples, and keeps a live page up to date.
function followTheme() {
  try {
    const airflow = window.parent !== window && window.parent.document.documentElement;
    if (airflow) document.documentElement.style.colorScheme = airflow.classList.contains("dark") ? "dark" : "light";
  } catch {} // framed by another site, which we may not read
}

function filterSamples() {
  const wanted = document.getElementById("show")?.value ?? "";
  for (const sample of document.querySelectorAll("[data-tags]")) {
    sample.hidden = wanted !== "" && !sample.dataset.tags.split(" ").includes(wanted);
  }
}

const drawn = new Map();

async function refresh() {
  if (document.hidden) return;
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of page.querySelectorAll("main > section")) {
    const shown = document.getElementById(fresh.id);
    // Leave alone what the reader has opened or chosen.
    const inUse = shown.querySelector("details[open]:not([data-first]), select:focus");
    if (drawn.get(fresh.id) !== fresh.innerHTML && !inUse) {
      const choice = shown.querySelector("select")?.value;
      drawn.set(fresh.id, fresh.innerHTML);
      shown.replaceWith(fresh);
      if (choice && fresh.querySelector("select")) fresh.querySelector("select").value = choice;
    }
  }
  filterSamples();
}

async function keepFresh() {
  const stale = document.getElementById("stale");
  await refresh().then(() => (stale.hidden = true), () => (stale.hidden = false));
  setTimeout(keepFresh, 3000);
}

followTheme();
setInterval(followTheme, 500);
document.addEventListener("change", filterSamples);
if (document.body.dataset.live) setTimeout(keepFresh, 3000);
