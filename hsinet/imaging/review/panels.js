// The panels beside the scan: the list of scans, the notices, the clusters and the scan's rows of the table.

import { byId, html, swatch } from "./elements.js";

const MARKS = { accepted: "✓", rejected: "✗", unreviewed: "" };
const WAITS = "This scan has no spectra until you accept or correct it.";
const MOST_SIDE_BY_SIDE = 3; // table rows that are shown as columns; more would not fit the panel
const MOST_NAMED = 6; // scans that the Finish dialog lists by name

// Show a scan's notes and its rows of the table. `facts` is the table's header, followed by the rows.
export function drawFacts({ notes, facts }) {
  byId("notes").replaceChildren(...notes.map((note) => html("li", {}, note)));
  const lines = facts.length - 1 > MOST_SIDE_BY_SIDE ? facts : facts[0].map((_, column) => facts.map((row) => row[column]));
  const isText = (value) => typeof value === "string" && !facts[0].includes(value);
  byId("facts").replaceChildren(
    ...lines.map(([first, ...values]) =>
      html("tr", {}, html("th", {}, cell(first)), ...values.map((value) => html("td", { className: isText(value) ? "text" : "" }, cell(value)))),
    ),
  );
}

// Show why the scan needs review, if it does, and a notice at the end of the list of scans.
export function drawNotices(view) {
  const { scans, number } = view;
  const left = scans.filter((scan) => scan.verdict === "unreviewed").length;
  const isLast = number === scans.length - 1;
  const scansAre = left === 1 ? "scan is" : "scans are";
  const progress = left ? `${left} ${scansAre} not yet accepted or rejected.` : "Every scan is reviewed: press Finish.";
  byId("end").hidden = left > 0 && !isLast;
  byId("end").textContent = isLast ? `This is the last scan. ${progress}` : progress;
  const [problem, accepting, cure] = explainReview(view);
  byId("waits").hidden = !scans[number].waits;
  byId("waits").replaceChildren(
    html("p", {}, `${problem} ${WAITS}`),
    html("p", {}, html("b", {}, accepting), ` ${cure}`),
  );
}

// Three texts for a scan that needs review: what is uncertain, what Accept would save, and how to correct it.
function explainReview({ disc, problems, edits }) {
  const unclear = "It is unclear which wood is heartwood.";
  if (disc?.heartwood)
    return [unclear, "Accept saves the two tissues as they are coloured here.", "Drag the orange boundary to correct it, or press Heartwood to remove it if the disc has no heartwood."];
  if (disc)
    return [unclear, "Accept saves all the wood as sapwood.", "To add a heartwood, press Heartwood and drag its boundary into place."];
  const cure = edits.includes("name")
    ? "Objects that share a name are averaged. Correct the objects with Name, Split, Merge or Paint out."
    : "Correct the plants with Split or Merge.";
  return [problems.join(" "), "Accept saves the regions under the names shown.", cure];
}

// Fill the Finish dialog with the scans that still need review, and return their names.
export function drawUnfinished({ scans, lapsed }) {
  const waiting = scans.filter((scan) => scan.waits).map((scan) => scan.name);
  const paragraph = (names, text) => {
    const more = names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "";
    return names.length ? [html("p", {}, `${text} (${names.length}): ${names.slice(0, MOST_NAMED).join(", ")}${more}.`)] : [];
  };
  byId("unfinished").replaceChildren(
    ...paragraph(lapsed, "Scans whose masks have changed since you accepted them, and that count as unreviewed"),
    ...paragraph(waiting, "Scans that still wait for review, and have no spectra in the table"),
  );
  return [...lapsed, ...waiting];
}

// The text of one value in the table.
function cell(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? value.toLocaleString("en", { maximumFractionDigits: 3 }) : (value ?? "");
}

// Draw the list of scans, and scroll it to the one numbered `shown`. A click on a scan calls `open` with its number.
export function drawList(scans, shown, open) {
  const reviewed = scans.filter((scan) => scan.verdict !== "unreviewed").length;
  byId("progress").textContent = `${reviewed} of ${scans.length} reviewed`;
  const waiting = scans.filter((scan) => scan.waits).length;
  if (waiting) byId("progress").append(`; ${waiting} without spectra`);
  byId("scans").replaceChildren(
    ...scans.map(({ name, verdict, confidence, waits }, number) => {
      const button = html(
        "button",
        { id: `scan-${number}`, onclick: () => open(number), ariaCurrent: number === shown },
        html("span", { className: `mark ${verdict}`, title: waits ? WAITS : verdict }, waits ? "?" : MARKS[verdict]),
        html("span", { className: "name" }, name),
        html("small", { title: "confidence" }, confidence?.toFixed(2) ?? ""),
      );
      return html("li", {}, button);
    }),
  );
  const list = document.querySelector("nav");
  const outer = list.getBoundingClientRect();
  const inner = byId("scans").children[shown ?? 0].getBoundingClientRect();
  list.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

// List a seedling scan's clusters with a checkbox each. Pointing calls `highlight`, and ticking calls `mark`.
export function drawClusters(view, highlight, mark) {
  byId("cluster-panel").hidden = !view.clusters;
  byId("clusters").replaceChildren(
    ...(view.clusters ?? []).map(({ number, plant, share, colour }) =>
      html(
        "label",
        { onpointerenter: () => highlight(number), onpointerleave: () => highlight(null) },
        html("input", { id: `cluster-${number}`, type: "checkbox", value: number, checked: plant, onchange: () => mark(number, !plant) }),
        swatch(colour),
        `${number} `,
        html("small", {}, `${(100 * share).toFixed(1)}%`),
      ),
    ),
  );
}
