// The review page's requests, buttons and keys. The server holds all the state, and every change is saved at once.

import { drawChart } from "./chart.js";
import { byId, set } from "./elements.js";
import { drawClusters, drawFacts, drawList, drawNotices, drawUnfinished } from "./panels.js";
import { Stage } from "./stage.js";

const ENDED =
  "This review has ended, or hsinet was stopped, so nothing is saved from this tab. " +
  "Run hsinet review again, and open the address that it prints.";
const TOOL_HINTS = {
  paint: "Drag over the pixels that should be left out.",
  erase: "Drag over your paint, or a defect in wood, to use those pixels again.",
  split: "Draw a line all the way through an object, where it should be split.",
  merge: "Draw a line from one piece to the other, to make them one object.",
  rename: "Click an object to name it. The other objects are then renamed to match.",
};
const main = document.querySelector("main");
const stage = new Stage(
  change,
  (number) => markCluster(number, !view.clusters.find((cluster) => cluster.number === number).plant),
  nameObject,
);
// The tab's id and the checkbox's state are kept when the page is reloaded.
const tab = (sessionStorage.tab ??= `${Math.random()}`);
byId("everywhere").checked = sessionStorage.everywhere !== "false";
byId("everywhere").onchange = ({ target }) => (sessionStorage.everywhere = target.checked);
let scans = [];
let view = null; // the server's latest data on the scan that is shown
let queue = Promise.resolve();
let waiting = 0; // tasks in the queue
let failures = 0;
let outcome = ""; // of the tasks so far, for the status line
let focused = ""; // the id of the control that had the focus before the tasks began

// Call the server and return its JSON: a POST if there is a body, else a GET. Throws the server's error message.
async function request(path, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error(ENDED);
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Queue a task, which calls the server and may return a new view. Tasks run in order, and only the last view is
// drawn, so a slow response never hides a later edit. A failure cancels the queued tasks, which may depend on it.
// `done` and `failed` are the texts for the status line; an empty one keeps the text of the task before.
// `leaving` says that another scan may be shown next, so the controls are locked until then.
function enqueue(task, { leaving = false, done = "Saved", failed = "Not done" } = {}) {
  if (waiting++ === 0) {
    outcome = "";
    focused = document.activeElement.id;
  }
  set(document.body, { "aria-busy": true });
  byId("status").textContent = "Working…";
  byId("error").hidden = true;
  stage.showMasks(true); // the reviewer must see every change
  if (leaving) main.inert = byId("cluster-panel").inert = true; // so that no unseen scan is accepted
  const failuresBefore = failures;
  queue = queue.then(async () => {
    try {
      if (failures === failuresBefore) {
        view = (await task()) ?? view;
        outcome = done || outcome;
      }
    } catch (error) {
      if (view) view = await request(`scans/${view.number}`).catch(() => view);
      failures += 1;
      outcome = failed || outcome;
      stage.drop();
      Object.assign(byId("error"), { hidden: false, textContent: error.message });
    }
    if (waiting === 1 && view) await draw();
    if (--waiting) return;
    main.inert = byId("cluster-panel").inert = false;
    if (document.activeElement === document.body && focused) byId(focused)?.focus({ preventScroll: true });
    byId("status").textContent = outcome;
    set(document.body, { "aria-busy": false });
  });
}

// `wanted` is the scan last asked for, so that one which cannot be read can be stepped over.
let wanted = 0;

function open(number) {
  if (!scans[number]) return;
  wanted = number;
  enqueue(() => request(`scans/${number}`), { leaving: true, done: "", failed: "" });
}

const save = (number, body) => request(`scans/${number}`, { ...body, tab, revision: view.revision });

// Save a change to the scan that is shown.
function change(body) {
  const number = (wanted = view.number);
  enqueue(() => save(number, body));
}

// Accept or reject the scan that is shown, and open the next one.
function giveVerdict(verdict, click) {
  if (click.detail > 1) return; // the second click of a double click would fall on the next scan
  const number = (wanted = view.number);
  enqueue(() => save(number, { verdict }), { leaving: true });
  open(number + 1);
}

// `direction` is "undo" or "redo", and `done` is the text for the status line.
function moveInHistory(direction, done) {
  const task = async () => {
    const answer = await request(direction, { tab, changes: view.changes });
    wanted = answer.number;
    return answer;
  };
  enqueue(task, { leaving: true, done });
}

// Show a dialog, and say whether it was answered with yes.
function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((answer) => (dialog.onclose = () => answer(dialog.returnValue === "yes")));
}

async function nameObject(point) {
  byId("new-name").value = "";
  if (await ask(byId("naming"))) change({ edit: { action: "name", points: [point], name: byId("new-name").value } });
}

function finish() {
  const task = async () => {
    view = { ...view, ...(await request("finish", {})), othersStale: false };
    document.body.inert = true;
  };
  enqueue(task, { done: "Finished. The table is up to date, and you can close this page." });
}

// Finish the review, but ask first if scans still need it. Relabelled clusters are applied to the other scans
// beforehand, since that may change masks that were accepted.
function askToFinish() {
  const task = async () => {
    const listing = await request("refresh", {});
    const [first] = drawUnfinished(listing);
    if (first === undefined) finish();
    else ask(byId("finishing")).then((yes) => (yes ? finish() : open(scans.findIndex((scan) => scan.name === first))));
    return { ...view, ...listing, othersStale: false };
  };
  enqueue(task, { done: "" });
}

function markCluster(number, plant) {
  change({ clusters: { [number]: plant }, everywhere: byId("everywhere").checked });
}

// Draw the whole page from `view`.
async function draw() {
  scans = view.scans;
  const { name, verdict } = scans[view.number];
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  Object.assign(byId("name"), { textContent: name, title: name });
  set(byId("accept"), { "aria-pressed": verdict === "accepted" });
  set(byId("reject"), { "aria-pressed": verdict === "rejected" });
  // A button that is truly disabled would lose the focus.
  const usable = {
    previous: Math.max(wanted, view.number) > 0,
    next: Math.min(wanted, view.number) < scans.length - 1,
    undo: view.canUndo,
    redo: view.canRedo,
    refresh: view.othersStale,
  };
  for (const [id, isUsable] of Object.entries(usable)) set(byId(id), { "aria-disabled": !isUsable });
  set(byId("heartwood"), { "aria-pressed": Boolean(view.disc?.heartwood) }).hidden = !view.disc;
  for (const [id, edit] of Object.entries({ split: "split", merge: "merge", rename: "name" }))
    byId(id).hidden = !view.edits.includes(edit);
  if (stage.tool && byId(stage.tool).hidden) toggleTool(null);
  drawFacts(view);
  drawNotices(view);
  drawList(scans, view.number, open);
  drawClusters(view, (number) => stage.highlight(number), markCluster);
  drawChart(view);
  drawHint();
  await stage.show(view);
}

// Write the line under the scan that says what the pointer does.
function drawHint() {
  let hint = "Drag to pan.";
  if (view.disc) hint = "Drag the pith or a boundary; hold Shift to scale a whole boundary.";
  if (view.clusters) hint = "Point at a pixel to see its cluster; click to switch it between plant and background.";
  hint = TOOL_HINTS[stage.tool] ?? hint;
  const leftOut = view.disc ? "Red pixels" : "Dimmed and red pixels";
  byId("hint").textContent = `${hint} Scroll to zoom. ${leftOut} are left out.`;
}

// Select a tool, or deselect it if it is selected already.
function toggleTool(tool) {
  stage.tool = stage.tool === tool ? null : tool;
  for (const id of Object.keys(TOOL_HINTS)) set(byId(id), { "aria-pressed": stage.tool === id });
  drawHint();
}

const actions = {
  previous: () => open(wanted - 1),
  next: () => open(wanted + 1),
  accept: (click) => giveVerdict("accepted", click),
  reject: (click) => giveVerdict("rejected", click),
  undo: () => moveInHistory("undo", "Undone"),
  redo: () => moveInHistory("redo", "Redone"),
  ...Object.fromEntries(Object.keys(TOOL_HINTS).map((tool) => [tool, () => toggleTool(tool)])),
  masks: () => stage.showMasks(!stage.masksShown),
  heartwood: () => change({ heartwood: view.disc.heartwood ? [] : view.disc.candidate, switched: true }),
  fit: () => stage.fit(),
  reset: () => change({ reset: true }),
  refresh: () => enqueue(() => request("refresh", {}).then(() => request(`scans/${view.number}`))),
  finish: askToFinish,
};
for (const [id, action] of Object.entries(actions))
  byId(id).onclick = (click) => byId(id).getAttribute("aria-disabled") === "true" || action(click);

document.addEventListener("keydown", (event) => {
  let key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (key === "z" && event.shiftKey) key = "y";
  const modified = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z" && key !== "y");
  const onSlider = event.target === byId("brush") && key.startsWith("Arrow");
  if (key === "Escape" && stage.drag) stage.drop();
  if (modified || onSlider || stage.drag || main.inert || document.body.inert || document.querySelector("dialog[open]")) return;
  const button = [...document.querySelectorAll("[data-keys]")].find(({ dataset }) => dataset.keys.split(" ").includes(key));
  if (key === "[" || key === "]") byId("brush").stepUp(key === "]" ? 1 : -1);
  // A key that is held down gives one verdict, also if it is Enter on the button.
  if (event.repeat && ["accept", "reject"].includes((button ?? event.target).id)) return event.preventDefault();
  if (!button || button.hidden) return;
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
  { leaving: true, done: "", failed: "" },
);
