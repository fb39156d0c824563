// The figures of a cell, a tile, a dot or a histogram's bar: under the pointer, or by the arrow keys.

const PICTURES = ".bars, .map, figure > svg, .treemap";
const MARKS = "td[data-tip], div[data-tip], g [data-tip]";
const tip = Object.assign(document.createElement("div"), { id: "tip", role: "status", hidden: true });

// The element that the tip is about.
let described = null;
// While the keys steer the tip, the focused picture, and the index of a bar or a mark in it.
let cursor = null;
let pressed = null;

function showTip(element, text, x, y) {
  hideTip();
  described = element;
  element.classList.add("described");
  tip.textContent = text;
  tip.hidden = false;
  const left = Math.min(x + 12, document.documentElement.clientWidth - tip.offsetWidth - 8);
  const above = y - tip.offsetHeight - 12;
  tip.style.translate = `${Math.max(left, 8)}px ${above < 8 ? y + 40 : above}px`;
}

function hideTip() {
  described?.classList.remove("described");
  tip.hidden = true;
}

// A cell of a map leaves its row and column to their headings.
function describe(mark) {
  if (!mark.matches(".map td")) return mark.dataset.tip;
  const headings = mark.closest("table").rows[0].cells;
  const column = `${headings[0].textContent} ${headings[mark.cellIndex].textContent}`;
  return `${mark.parentElement.cells[0].textContent}\n${column}: ${mark.dataset.tip}`;
}

function histogram(bars) {
  const [low, high, ...counts] = bars.dataset.figures.split(" ").map(Number);
  return { low, high, counts };
}

function showBar(bars, index) {
  const { low, high, counts } = histogram(bars);
  // Enough digits to tell one edge from the next.
  const narrowness = Math.max(Math.abs(low), Math.abs(high)) / (high - low);
  const digits = Math.min(3 + Math.max(0, Math.ceil(Math.log10(narrowness))), 9);
  const edge = (at) => Number((low * (1 - at / counts.length) + high * (at / counts.length)).toPrecision(digits));
  const range = low === high ? `${edge(0)}` : `${edge(index)} to ${edge(index + 1)}`;
  // If all the values are the same, there is one bar to speak of.
  const at = low === high ? counts.findIndex((count) => count > 0) : index;
  const total = counts.reduce((sum, count) => sum + count);
  const share = Number(((100 * counts[at]) / total).toPrecision(3));
  const amount = `${counts[at].toLocaleString("en")} of ${total.toLocaleString("en")} values (${share}%)`;
  const box = bars.getBoundingClientRect();
  const name = bars.closest("tr").cells[0].textContent;
  showTip(bars, `${name}\n${range}\n${amount}`, box.left + (box.width * at) / counts.length, box.top);
  bars.style.setProperty("--bar", at);
  bars.style.setProperty("--bars", counts.length);
}

function point({ target, clientX, clientY }) {
  cursor = null;
  const owner = target.closest?.(".bars, [data-tip]");
  if (!owner) return hideTip();
  if (!owner.matches(".bars")) return showTip(owner, describe(owner), clientX, clientY);
  const box = owner.getBoundingClientRect();
  const bars = histogram(owner).counts.length;
  showBar(owner, clamp(Math.floor(((clientX - box.left) / box.width) * bars), bars));
}

function clamp(index, length) {
  return Math.max(0, Math.min(index, length - 1));
}

function showCursor() {
  const { picture, index } = cursor;
  if (picture.matches(".bars")) return showBar(picture, index);
  const mark = picture.querySelectorAll(MARKS)[index];
  const box = mark.getBoundingClientRect();
  showTip(mark, describe(mark), box.left + box.width / 2, box.top);
}

function startCursor(picture) {
  const counts = picture.matches(".bars") ? histogram(picture).counts : [0];
  cursor = { picture, index: counts.indexOf(Math.max(...counts)) };
  if (picture.matches(".bars")) reveal(picture.parentElement);
  showCursor();
}

// Up and down keep to a column of a map, and pass over its gaps.
function moveCursor(key) {
  const { picture, index } = cursor;
  const step = key === "ArrowRight" || key === "ArrowDown" ? 1 : -1;
  if (picture.matches(".bars")) {
    cursor.index = clamp(index + step, histogram(picture).counts.length);
  } else {
    const marks = picture.querySelectorAll(MARKS);
    const keepsColumn = picture.matches(".map") && (key === "ArrowUp" || key === "ArrowDown");
    let next = index + step;
    while (keepsColumn && marks[next] && marks[next].cellIndex !== marks[index].cellIndex) next += step;
    if (marks[next]) cursor.index = next;
    marks[cursor.index].scrollIntoView({ block: "nearest", inline: "nearest" });
    reveal(marks[cursor.index]);
  }
  showCursor();
}

function makeFocusable(picture) {
  if (picture.matches(".bars")) Object.assign(picture, { role: "img", ariaLabel: "histogram", tabIndex: 0 });
  else if (picture.querySelector(MARKS)) picture.tabIndex = 0;
}

const isPicture = (element) => element.matches?.(`:is(${PICTURES})[tabindex]`);

document.addEventListener("pointermove", point);
document.addEventListener("pointerdown", (event) => {
  pressed = event.target;
  point(event);
});
document.addEventListener("focusin", ({ target }) => {
  // A tap gives the focus too, and has already chosen its own bar.
  if (isPicture(target) && !target.contains(pressed)) startCursor(target);
  pressed = null;
});
document.addEventListener("focusout", () => {
  if (cursor) hideTip();
  cursor = null;
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    cursor = null;
    hideTip();
  } else if (event.key.startsWith("Arrow") && !event.altKey && !event.metaKey && isPicture(event.target)) {
    event.preventDefault();
    if (cursor) moveCursor(event.key);
    else startCursor(event.target);
  }
});
document.addEventListener("scroll", () => (cursor ? showCursor() : hideTip()), true);
