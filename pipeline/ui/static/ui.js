// Says that the next page is on its way, and asks again for a page whose reports are still being made.
"use strict";
const loading = document.getElementById("loading");
let isLeaving = false;

function leave(isDownload) {
  isLeaving = !isDownload;
  loading.textContent = isDownload ? "Preparing the download…" : "Loading…";
  // A download leaves this page in place, and no event tells when it begins.
  if (isDownload) setTimeout(() => (loading.textContent = ""), 4000);
}
addEventListener("submit", () => leave(false));
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) leave(["/calls.csv", "/file"].includes(link.pathname));
});
// The browser may keep a page in memory for its back button, with rows that have been erased since.
addEventListener("pageshow", (event) => event.persisted && location.reload());

if ("busy" in document.body.dataset) {
  const timer = setInterval(() => {
    if (isLeaving || document.activeElement.closest("form")) return;
    clearInterval(timer);
    location.reload();
  }, 1000);
}
