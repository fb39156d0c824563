// Tables and maps that are wider or taller than the screen.

// The fade at a scroller's right edge, as in the stylesheet.
const FADE_WIDTH = 28;
const scrollers = new Map();

// A phone shows no scroll bar, so a table that is cut off would pass for whole.
function cue(scroller) {
  const fits = scroller.firstElementChild.offsetWidth <= scroller.clientWidth;
  const hasMore = !fits && scroller.scrollLeft + scroller.clientWidth < scroller.scrollWidth - 1;
  scroller.classList.toggle("fits", fits);
  scroller.classList.toggle("has-more", hasMore);
  const words = scrollers.get(scroller);
  words.hidden = fits;
  words.textContent = hasMore ? "Scroll sideways for more →" : "← Scroll sideways for more";
  keepHeadings(scroller);
}

// The stylesheet keeps headings in sight, but cannot inside a box that scrolls sideways.
function keepHeadings(scroller) {
  const table = scroller.firstElementChild;
  const hidden = document.querySelector("nav").getBoundingClientRect().bottom - table.getBoundingClientRect().top;
  const room = table.offsetHeight - 2 * table.tHead.offsetHeight;
  const shift = scroller.classList.contains("fits") ? 0 : Math.max(0, Math.min(hidden, room));
  table.tHead.style.top = shift ? `${shift}px` : "";
}

// Scrolls sideways until `cell` is clear of the first column, which stays in place, and of the edge.
function reveal(cell) {
  const scroller = cell.closest(".scroll");
  if (!scroller || cell.cellIndex === 0) return;
  const [own, first, frame] = [cell, cell.parentElement.cells[0], scroller].map((it) => it.getBoundingClientRect());
  const pastLeft = own.left - Math.max(first.right, frame.left);
  const pastRight = own.right - (frame.right - FADE_WIDTH);
  scroller.scrollLeft += Math.min(pastLeft, Math.max(pastRight, 0));
}

function watchScrolling(scroller) {
  const words = Object.assign(document.createElement("p"), { className: "cue", hidden: true });
  scroller.before(words);
  scrollers.set(scroller, words);
  scroller.addEventListener("scroll", () => cue(scroller));
}

window.addEventListener("resize", () => scrollers.forEach((_, scroller) => cue(scroller)));
window.addEventListener("scroll", () => scrollers.forEach((_, scroller) => keepHeadings(scroller)));
