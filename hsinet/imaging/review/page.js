// The list, the buttons and the keys. The server holds all the state, and every change is saved at once.

import { drawChart } from "./chart.js";
import { byId, set } from "./elements.js";
import { drawClusters, drawFacts, drawList, drawNotices } from "./panels.js";
import { Stage } from "./stage.js";

const ENDED =
  "This review has ended, or hsinet was stopped, so nothing is saved from this tab. " +
  "Run hsinet review again, and open the address that it prints.";
const main = document.querySelector("main");
const stage = new Stage(change, (number) => {
  markCluster(number, !view.clusters.find((cluster) => cluster.number === number).plant);
});
let scans = [];
let view = null; // the server's last word on the scan that is shown
let queue = Promise.resolve();
let waiting = 0;
let failures = 0;

async function request(path, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error(ENDED);
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Run the tasks in order. Only the last one's view is drawn, so a slow answer never undoes a later edit.
// A failure drops the tasks behind it, which were asked for on the strength of what was not saved.
function enqueue(task, { leaving = false, done = "Saved" } = {}) {
  waiting += 1;
  set(document.body, { "aria-busy": true });
  byId("status").textContent = "Working…";
  byId("error").hidden = true;
  stage.showMasks(true); // nothing may change unseen
  if (leaving) main.inert = byId("cluster-panel").inert = true; // or be accepted before it is seen
  const failuresBefore = failures;
  queue = queue.then(async () => {
    try {
      if (failures === failuresBefore) view = (await task()) ?? view;
    } catch (error) {
      if (view) view = await request(`scans/${view.number}`).catch(() => view);
      failures += 1;
      stage.drop();
      Object.assign(byId("error"), { hidden: false, textContent: error.message });
    }
    if (waiting === 1 && view) await draw();
    if (--waiting) return;
    main.inert = byId("cluster-panel").inert = false;
    byId("status").textContent = byId("error").hidden ? done : "Not done";
    set(document.body, { "aria-busy": false });
  });
}

// `wanted` is the scan last asked for, so that one which cannot be read can be stepped over.
let wanted = 0;

function open(number) {
  if (!scans[number]) return;
  wanted = number;
  enqueue(() => request(`scans/${number}`), { leaving: true, done: "" });
}

const save = (number, body) => request(`scans/${number}`, { ...body, revision: view.revision });

function change(body) {
  const number = (wanted = view.number);
  enqueue(() => save(number, body));
}

function giveVerdict(verdict, click) {
  if (click.detail > 1) return; // the second click of a double click would fall on the next scan
  const number = (wanted = view.number);
  enqueue(
    async () => {
      view = await save(number, { verdict });
      return scans[number + 1] && request(`scans/${(wanted = number + 1)}`);
    },
    { leaving: true },
  );
}

async function undo() {
  const undone = await request("undo", {});
  wanted = undone.number;
  return undone;
}

function markCluster(number, plant) {
  change({ clusters: { [number]: plant }, everywhere: byId("everywhere").checked });
}

async function draw() {
  scans = view.scans;
  const { name, verdict } = scans[view.number];
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  byId("name").textContent = name;
  set(byId("accept"), { "aria-pressed": verdict === "accepted" });
  set(byId("reject"), { "aria-pressed": verdict === "rejected" });
  byId("previous").disabled = Math.max(wanted, view.number) === 0;
  byId("next").disabled = Math.min(wanted, view.number) === scans.length - 1;
  set(byId("heartwood"), { "aria-pressed": Boolean(view.disc?.heartwood) }).hidden = !view.disc;
  byId("undo").disabled = !view.canUndo;
  byId("refresh").hidden = !view.othersStale;
  drawFacts(view);
  drawNotices(view);
  drawList(scans, view.number, open);
  drawClusters(view, (number) => stage.highlight(number), markCluster);
  drawChart(view);
  drawHint();
  await stage.show(view);
}

function drawHint() {
  let hint = "Drag to pan.";
  if (view.disc) hint = "Drag the pith or a boundary; hold Shift to scale a whole boundary.";
  if (view.clusters) hint = "Point at a pixel to see its cluster; click to switch it between plant and background.";
  if (stage.brush === "paint") hint = "Drag over what should be left out.";
  if (stage.brush === "erase") hint = `Drag over your own paint${view.disc ? ", or wood marked as a defect," : ""} to take it back.`;
  const leftOut = view.disc ? "Red pixels" : "Dimmed and red pixels";
  byId("hint").textContent = `${hint} Scroll to zoom. ${leftOut} are left out.`;
}

function takeBrush(brush) {
  stage.brush = stage.brush === brush ? null : brush;
  for (const id of ["paint", "erase"]) set(byId(id), { "aria-pressed": stage.brush === id });
  drawHint();
}

const actions = {
  previous: () => open(wanted - 1),
  next: () => open(wanted + 1),
  accept: (click) => giveVerdict("accepted", click),
  reject: (click) => giveVerdict("rejected", click),
  undo: () => enqueue(undo, { leaving: true, done: "Undone" }),
  paint: () => takeBrush("paint"),
  erase: () => takeBrush("erase"),
  masks: () => stage.showMasks(!stage.masksShown),
  heartwood: () => change({ heartwood: view.disc.heartwood ? [] : view.disc.candidate }),
  fit: () => stage.fit(),
  reset: () => change({ reset: true }),
  refresh: () => enqueue(() => request("refresh", {}).then(() => request(`scans/${view.number}`))),
  finish: () =>
    enqueue(async () => {
      view = { ...view, ...(await request("finish", {})), othersStale: false };
      document.body.inert = true;
    }, { done: "Finished. The table is up to date, and you can close this page." }),
};
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;

document.addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const modified = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  const onSlider = event.target === byId("brush") && key.startsWith("Arrow");
  if (key === "Escape" && stage.drag) stage.drop();
  if (modified || onSlider || stage.drag || main.inert || document.body.inert) return;
  const button = [...document.querySelectorAll("[data-keys]")].find(({ dataset }) => dataset.keys.split(" ").includes(key));
  if (key === "[" || key === "]") byId("brush").stepUp(key === "]" ? 1 : -1);
  if (!button || button.hidden || (event.repeat && ["accept", "reject"].includes(button.id))) return;
  event.preventDefault();
  button.click();
});
addEventListener("beforeunload", (event) => waiting && event.preventDefault());

enqueue(
  async () => {
    const listing = await request("scans");
    scans = listing.scans;
    document.title = `Review of ${listing.table}`;
    byId("table").textContent = document.title;
    drawList(scans, null, open);
    const named = scans.findIndex((scan) => `#${encodeURIComponent(scan.name)}` === location.hash);
    wanted = named >= 0 ? named : Math.max(0, scans.findIndex((scan) => scan.verdict === "unreviewed"));
    return request(`scans/${wanted}`);
  },
  { leaving: true, done: "" },
);
