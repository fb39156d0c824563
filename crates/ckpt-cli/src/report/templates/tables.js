// Searching and sorting.

const MORE_ROWS = 200;
const LAYER_PHRASE = /(?:^|\s)layers?\s+(\d+)(?=\s|$)/g;
const collator = new Intl.Collator("en", { numeric: true });

// Whether `text` has the parts of a word in order. The parts are what lies between its stars.
function matches(text, parts) {
  const isDigit = (character) => /\d/.test(character);
  let from = 0;
  return parts.every((part, index) => {
    // A number at either end of a word is whole: `1` is not `10` or `21`.
    const startsInNumber = index === 0 && isDigit(part.charAt(0));
    const endsInNumber = index === parts.length - 1 && isDigit(part.slice(-1));
    const cutsNumber = (at) =>
      (startsInNumber && isDigit(text.charAt(at - 1))) || (endsInNumber && isDigit(text.charAt(at + part.length)));
    let at = text.indexOf(part, from);
    while (at >= 0 && cutsNumber(at)) at = text.indexOf(part, at + 1);
    from = at + part.length;
    return at >= 0;
  });
}

// Where rows have layers, `layer 1` means that layer, and not expert 1 of another.
function search(rows, query) {
  let text = query.toLowerCase();
  let layers = [];
  if (rows.some((row) => row.layer !== undefined)) {
    layers = Array.from(text.matchAll(LAYER_PHRASE), (phrase) => Number(phrase[1]));
    text = text.replace(LAYER_PHRASE, " ");
  }
  const words = text.split(/\s+/).map((word) => word.split("*"));
  const isInLayers = (row) => layers.length === 0 || layers.includes(Number(row.layer));
  return rows.filter((row) => isInLayers(row) && words.every((parts) => matches(row.text, parts)));
}

function number(cell) {
  return parseFloat(cell.dataset.order ?? cell.textContent.replaceAll(",", "").replace("inf", "Infinity"));
}

// A blank stays last, whichever the direction.
function sorted(rows, heading, direction) {
  const isNumeric = heading.classList.contains("num");
  const keyed = rows.map((row) => {
    const cell = row.element.cells[heading.cellIndex];
    const key = isNumeric ? number(cell) : cell.textContent;
    return { row, key, isBlank: key === "" || Number.isNaN(key) };
  });
  const compare = isNumeric ? (a, b) => (a > b) - (a < b) : collator.compare;
  keyed.sort((a, b) => a.isBlank - b.isBlank || direction * compare(a.key, b.key));
  return keyed.map(({ row }) => row);
}

// Each table's search, order and length, by its section. They are kept in the history entry, so that
// Back and Reload bring them back together. A browser by itself would restore only the search box.
const views = { ...history.state };

function rememberViews() {
  try {
    history.replaceState(views, "");
  } catch {
    // Safari limits how often this is done, and a sandbox may forbid it. The page then starts afresh.
  }
}

function enliven(listing) {
  const [tools, input, count, scroller, body, more] = [".tools", "input", "output", ".scroll", "tbody", ".more"].map(
    (selector) => listing.querySelector(selector),
  );
  const headings = listing.querySelector("thead tr").cells;
  const firstRows = Number(listing.dataset.firstRows);
  const view = (views[listing.closest("section").id] ??= { query: "", limit: firstRows, column: null, direction: 1 });
  // Figures are not searched, so that "12" finds a layer.
  let rows = Array.from(body.rows, (element) => {
    const words = Array.from(element.querySelectorAll("td:first-child, .text, .remark"), (cell) => cell.textContent);
    return { element, layer: element.dataset.layer, text: words.join(" ").toLowerCase() };
  });

  const show = () => {
    const found = search(rows, view.query);
    body.replaceChildren(...found.slice(0, view.limit).map((row) => row.element));
    const isCut = found.length > view.limit;
    const [some, all] = (isCut ? [view.limit, found.length] : [found.length, rows.length]).map((n) =>
      n.toLocaleString("en"),
    );
    count.textContent = `${some} of ${all}${isCut && found.length < rows.length ? " found" : ""}`;
    more.hidden = !isCut;
    more.textContent = `Show ${Math.min(found.length - view.limit, MORE_ROWS)} more`;
  };
  const sort = (heading) => {
    listing.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    rows = sorted(rows, heading, view.direction);
  };
  const change = (changes) => {
    Object.assign(view, changes);
    if (changes.direction) sort(headings[view.column]);
    show();
    cue(scroller);
    rememberViews();
  };

  tools.hidden = rows.length <= firstRows && !listing.closest("#tensors");
  input.addEventListener("input", () => change({ query: input.value }));
  more.addEventListener("click", () => change({ limit: view.limit + MORE_ROWS }));
  for (const button of listing.querySelectorAll("th button")) {
    const heading = button.parentElement;
    button.addEventListener("click", () => {
      const first = heading.classList.contains("num") ? -1 : 1;
      change({ column: heading.cellIndex, direction: view.column === heading.cellIndex ? -view.direction : first });
      // Other rows make the columns wider or narrower.
      reveal(heading);
    });
    button.addEventListener("keyup", () => reveal(heading));
  }

  input.value = view.query;
  if (headings[view.column]) sort(headings[view.column]);
  show();
}

// A link to a section makes a history entry of its own.
window.addEventListener("hashchange", rememberViews);
