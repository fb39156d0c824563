// Starts the other scripts. The page reads well without them. Text is only ever set as text.

document.documentElement.classList.add("loading");
document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll(PICTURES).forEach(makeFocusable);
  document.querySelectorAll(".scroll").forEach(watchScrolling);
  document.querySelectorAll(".listing").forEach(enliven);
  document.body.append(tip);
  document.documentElement.classList.remove("loading");
  document.querySelectorAll(".scroll").forEach(cue);
  document.querySelectorAll("th[aria-sort], thead th.marked").forEach(reveal);
});
