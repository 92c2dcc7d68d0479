// What stands beside the scan: the list, the notices, the clusters and the scan's rows.

import { byId, html, swatch } from "./elements.js";

const MARKS = { accepted: "✓", rejected: "✗", unreviewed: "" };
const WAITS = "This scan has no spectra until you accept or correct it.";
const MOST_SIDE_BY_SIDE = 3; // rows of the table; more stand one below the other
const MOST_NAMED = 6;

// `facts` is the table's header, and then its rows.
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

export function drawNotices(view) {
  const { scans, number } = view;
  const left = scans.filter((scan) => scan.verdict === "unreviewed").length;
  const last = number === scans.length - 1;
  const end = left ? `${left} still ${left === 1 ? "has" : "have"} no verdict.` : "Every scan has a verdict: press Finish.";
  Object.assign(byId("end"), { hidden: left > 0 && !last, textContent: `${last ? "This is the last scan. " : ""}${end}` });
  const [doubt, accepting, cure] = whyItWaits(view);
  byId("waits").hidden = !scans[number].waits;
  byId("waits").replaceChildren(
    html("p", {}, `${doubt} ${WAITS}`),
    html("p", {}, html("b", {}, accepting), ` ${cure}`),
  );
}

// The doubt, what Accept would save, and how to put it right.
function whyItWaits({ disc, doubts, edits }) {
  const unclear = "It is unclear which wood is heartwood.";
  if (disc?.heartwood)
    return [unclear, "Accept saves the two tissues as they are tinted.", "Drag the orange boundary to correct it, or press Heartwood if there is none."];
  if (disc)
    return [unclear, "Accept saves all the wood as sapwood.", "To add a heartwood, press Heartwood and drag its boundary into place."];
  const cure = edits.includes("name")
    ? "Objects that share a name are averaged. Correct them with Name, Split, Merge or Paint out."
    : "Correct them with Split or Merge.";
  return [doubts.join(" "), "Accept saves the regions under the names shown.", cure];
}

// What Finish would leave undone. Returns those scans' names.
export function drawUnfinished({ scans, lapsed }) {
  const waiting = scans.filter((scan) => scan.waits).map((scan) => scan.name);
  const paragraph = (names, text) => {
    const more = names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "";
    return names.length ? [html("p", {}, `${text} (${names.length}): ${names.slice(0, MOST_NAMED).join(", ")}${more}.`)] : [];
  };
  byId("unfinished").replaceChildren(
    ...paragraph(lapsed, "Scans whose masks have changed since you accepted them, and that count as unreviewed"),
    ...paragraph(waiting, "Scans that still wait, and have no spectra in the table"),
  );
  return [...lapsed, ...waiting];
}

function cell(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? value.toLocaleString("en", { maximumFractionDigits: 3 }) : (value ?? "");
}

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
  const [list, current] = [document.querySelector("nav"), byId("scans").children[shown ?? 0]];
  const [outer, inner] = [list, current].map((element) => element.getBoundingClientRect());
  list.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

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
