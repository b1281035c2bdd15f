"use strict";

/**
 * Replaces the parts of the page that change. What is being typed stays, and so do the open details.
 * @returns {Promise<void>}
 */
async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
    if (!response.ok) {
      throw new Error(await response.text());
    }
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const open of document.querySelectorAll("details[open]")) {
      fresh.getElementById(open.id)?.setAttribute("open", "");
    }
    for (const part of document.querySelectorAll("[data-live]")) {
      part.replaceWith(fresh.getElementById(part.id));
    }
    document.title = fresh.title;
    stale.hidden = true;
    document.body.classList.remove("stale");
  } catch (error) {
    stale.textContent = "This is out of date, since the broker does not answer (" + error.message.trim() + "). Retrying.";
    stale.hidden = false;
    document.title = "(?) kmirror";
    document.body.classList.add("stale");
  }
}

/** @returns {void} */
function refreshLater() {
  setTimeout(() => refresh().then(refreshLater), 10000);
}

refreshLater();
