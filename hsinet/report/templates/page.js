// What a reader can do in a report: point at a plot, and sort and search a table.
// Users' text reaches the page only through textContent, so it is never read as markup.

const NO_POINT = 0xffff; // as in plot.py
const REACH = 24; // px from the pointer to a point that it names
const OVERLAP = 3; // px between points that look like one
const MOST_NAMED = 6;
const MORE_ROWS = 1000;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function fromBase64(text) {
  return Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
}

// Plots

const tip = element("div", "", "tip");
const ring = element("div", "", "ring");
tip.setAttribute("role", "tooltip");
document.body.append(tip, ring);

function hideTip() {
  tip.hidden = ring.hidden = true;
}

/** The rows of a CSV link, without the apostrophe that keeps spreadsheets from running a formula. */
function readCsv(link) {
  const text = new TextDecoder().decode(fromBase64(link.getAttribute("href").split(",")[1]));
  const rows = [[]];
  for (const [, quoted, plain, end] of text.matchAll(/(?:"((?:[^"]|"")*)"|([^,\n]*))(,|\n)/g)) {
    rows.at(-1).push((plain ?? quoted.replaceAll('""', '"')).replace(/^'(?='*\s*[=+\-@])/, ""));
    if (end === "\n") rows.push([]);
  }
  return rows;
}

/** A value of a plot's data, with four digits if it is a fraction. */
function readable(text) {
  if (text === "true" || text === "false") return text === "true" ? "yes" : "no";
  if (!/^-?\d+\.\d{3,}(e[-+]?\d+)?$/.test(text)) return text;
  return Math.abs(text) >= 1000 ? Number(text).toFixed(1) : String(Number(Number(text).toPrecision(4)));
}

/** Where the named points are in the window: a list of {row, x, y}. */
function pointsOf(figure, places) {
  const image = figure.querySelector("img");
  const narrow = figure.querySelector("source");
  const shown = narrow && matchMedia(narrow.media).matches ? narrow : image;
  const [left, bottom, width, height] = JSON.parse(shown.dataset.box);
  const frame = image.getBoundingClientRect();
  const points = [];
  for (let row = 0; row < places.byteLength / 4; row++) {
    const across = places.getUint16(4 * row, true);
    const up = places.getUint16(4 * row + 2, true);
    if (across === NO_POINT || up === NO_POINT) continue;
    const x = frame.left + frame.width * (left + (width * across) / NO_POINT);
    const y = frame.bottom - frame.height * (bottom + (height * up) / NO_POINT);
    points.push({ row, x, y });
  }
  return points;
}

/** The point nearest to the pointer, and then those that it hides. */
function pointsUnder(event, points) {
  const distance = (point, from) => Math.hypot(point.x - from.x, point.y - from.y);
  const near = points.filter((point) => distance(point, event) <= REACH);
  near.sort((a, b) => distance(a, event) - distance(b, event));
  return near.filter((point) => distance(point, near[0]) <= OVERLAP);
}

function showTip(points, [headers, ...rows]) {
  tip.replaceChildren();
  for (const { row } of points.slice(0, MOST_NAMED)) {
    const [name, ...values] = rows[row];
    const facts = values.map((value, column) => value && `${headers[column + 1]}: ${readable(value)}`);
    tip.append(element("b", `${headers[0]} ${name}`), element("div", facts.filter(Boolean).join(" · ")));
  }
  if (points.length > MOST_NAMED) tip.append(element("b", `and ${points.length - MOST_NAMED} more here`));
  tip.hidden = ring.hidden = false;
  const { x, y } = points[0];
  const left = Math.max(4, Math.min(x - tip.offsetWidth / 2, document.documentElement.clientWidth - tip.offsetWidth - 4));
  const top = y > tip.offsetHeight + 16 ? y - tip.offsetHeight - 14 : y + 14;
  Object.assign(tip.style, { left: `${scrollX + left}px`, top: `${scrollY + top}px` });
  Object.assign(ring.style, { left: `${scrollX + x}px`, top: `${scrollY + y}px` });
}

function setUpFigure(figure) {
  const image = figure.querySelector("img");
  Object.assign(figure.querySelector("a.svg"), { href: image.getAttribute("src"), hidden: false });
  let places, rows; // read at the first use, so that a large report opens quickly
  function point(event) {
    places ??= new DataView(fromBase64(figure.dataset.places).buffer);
    const points = pointsUnder(event, pointsOf(figure, places));
    if (!points.length) return hideTip();
    rows ??= readCsv(figure.querySelector("a.csv"));
    showTip(points, rows);
  }
  image.addEventListener("pointermove", point);
  image.addEventListener("pointerdown", point);
  image.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hideTip());
}

// Tables

const collator = new Intl.Collator("en", { numeric: true });

function isBlank(text) {
  return text === "" || text === "undefined" || text === "–";
}

/** The number that a cell begins with, as in "1,200", "+4%", "< 0.001" or "0.3 ± 0.1"; or NaN. */
function numberIn(text) {
  return parseFloat(text.replace(/^[<±]\s*|,(?=\d{3})/g, "").replace("−", "-"));
}

/** The rows in the order of one column: as numbers if all are, and blanks last. */
function sorted(rows, column, direction) {
  const filled = rows.filter((row) => !isBlank(row.cells[column]));
  const keyed = filled.map((row) => ({ row, text: row.cells[column], number: numberIn(row.cells[column]) }));
  const numeric = keyed.every(({ number }) => !Number.isNaN(number));
  keyed.sort((a, b) => direction * ((numeric && a.number - b.number) || collator.compare(a.text, b.text)));
  return [...keyed.map(({ row }) => row), ...rows.filter((row) => isBlank(row.cells[column]))];
}

function rowElement({ cells: [name, ...others], highlighted }) {
  const row = element("tr", "", highlighted ? "kept" : "");
  row.insertCell().append(element("div", name));
  row.append(...others.map((text) => element("td", text)));
  return row;
}

function setUpTable(table) {
  const body = table.querySelector("tbody");
  const [search, count, moreButton] = ["input", ".count", ".more"].map((name) => table.querySelector(name));
  const lists = [...table.querySelectorAll("select")];
  const headers = [...table.querySelectorAll("th")];
  const held = JSON.parse(table.querySelector("script").textContent);
  const first = [...body.rows].map((row) => [...row.cells].map((cell) => cell.textContent));
  const highlighted = new Set(held.highlighted);
  const rows = [...first, ...held.more].map((cells, row) => ({ cells, highlighted: highlighted.has(row) }));
  let inOrder = rows;
  let most = first.length;

  function matching() {
    const words = (search?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const chosen = lists.filter((list) => list.selectedIndex > 0);
    const found = inOrder.filter(({ cells }) => {
      const text = cells.join("\n").toLowerCase();
      return words.every((word) => text.includes(word)) && chosen.every((list) => cells[list.dataset.column] === list.value);
    });
    // Tree 12 is not to be lost among all the rows that have a 12 somewhere.
    const isNamed = ({ cells }) => words.length && cells[0].toLowerCase() === words.join(" ");
    return [...found.filter(isNamed), ...found.filter((row) => !isNamed(row))];
  }

  function show() {
    const found = matching();
    const shown = found.slice(0, most);
    const [some, matches, all] = [shown, found, rows].map((list) => list.length.toLocaleString("en"));
    body.replaceChildren(...shown.map(rowElement));
    count.textContent = `Showing ${some} of ${found.length < rows.length ? `${matches} matching rows, out of ${all}` : `${all} rows`}.`;
    if (shown.length === rows.length) count.textContent = `${all} rows.`;
    moreButton.hidden = shown.length === found.length;
  }

  function showFromTop() {
    most = first.length;
    show();
    table.querySelector(".rows").scrollTop = 0;
  }

  for (const [column, header] of rows.length > 2 ? headers.entries() : []) {
    header.replaceChildren(element("button", header.textContent));
    header.addEventListener("click", () => {
      // Up, down, and back to the report's own order.
      const order = { none: "ascending", ascending: "descending", descending: "none" }[header.getAttribute("aria-sort") ?? "none"];
      headers.forEach((other) => other.setAttribute("aria-sort", other === header ? order : "none"));
      inOrder = order === "none" ? rows : sorted(rows, column, order === "ascending" ? 1 : -1);
      showFromTop();
    });
  }
  for (const list of lists) {
    const values = [...new Set(rows.map(({ cells }) => cells[list.dataset.column]))].sort(collator.compare);
    values.forEach((value) => list.add(new Option(value, value)));
  }
  if (search) {
    search.parentElement.hidden = false;
    search.parentElement.addEventListener("input", showFromTop);
  }
  moreButton.hidden = !held.more.length;
  moreButton.addEventListener("click", () => {
    most += MORE_ROWS;
    show();
  });
}

hideTip();
document.addEventListener("pointerdown", hideTip, true);
document.querySelectorAll("figure").forEach(setUpFigure);
document.querySelectorAll(".table").forEach(setUpTable);
