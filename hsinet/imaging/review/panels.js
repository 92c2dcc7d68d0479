// What stands beside the scan: the list, the notices, the clusters and the scan's rows.

import { byId, html, swatch } from "./elements.js";

const MARKS = { accepted: "✓", rejected: "✗", unreviewed: "" };
const WAITS = "hsinet is unsure of this disc. Its spectra stay empty until you accept or correct it.";

export function drawFacts({ notes, facts }) {
  byId("notes").replaceChildren(...notes.map((note) => html("li", {}, note)));
  byId("facts").replaceChildren(
    ...facts.map(([name, ...values]) =>
      html("tr", {}, html("th", {}, name), ...values.map((value) => html("td", {}, cell(value)))),
    ),
  );
}

export function drawNotices({ scans, number }) {
  const left = scans.filter((scan) => scan.verdict === "unreviewed").length;
  const last = number === scans.length - 1;
  const end = left ? `${left} still ${left === 1 ? "has" : "have"} no verdict.` : "Every scan has a verdict: press Finish.";
  Object.assign(byId("end"), { hidden: left > 0 && !last, textContent: `${last ? "This is the last scan. " : ""}${end}` });
  Object.assign(byId("waits"), { hidden: !scans[number].waits, textContent: WAITS });
}

function cell(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? value.toLocaleString("en", { maximumFractionDigits: 3 }) : (value ?? "");
}

export function drawList(scans, shown, open) {
  const reviewed = scans.filter((scan) => scan.verdict !== "unreviewed").length;
  byId("progress").textContent = `${reviewed} of ${scans.length} reviewed`;
  const waiting = scans.filter((scan) => scan.waits).length;
  if (waiting) byId("progress").append(`; ${waiting} without spectra until reviewed`);
  byId("scans").replaceChildren(
    ...scans.map(({ name, verdict, confidence, waits }, number) => {
      const button = html(
        "button",
        { onclick: () => open(number), ariaCurrent: number === shown },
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
        html("input", { type: "checkbox", value: number, checked: plant, onchange: () => mark(number, !plant) }),
        swatch(colour),
        `${number} `,
        html("small", {}, `${(100 * share).toFixed(1)}%`),
      ),
    ),
  );
}
