// Turns the pointer, the wheel, the keys and the search box into changes of view, and starts the page.

/** The bars that the search has found, by start. */
let found = [];

function search() {
  const query = byId("search").value.toLowerCase();
  state.matches = query === "" ? null : Uint8Array.from(texts, (text) => text.toLowerCase().includes(query));
  found = query === "" ? [] : [...starts.keys()].filter((bar) => !isDimmed(bars.name[bar]));
  found.sort((a, b) => starts[a] - starts[b]);
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  const lit = buffers.filter(({ name }) => !isDimmed(name)).length;
  byId("found").value = query === "" ? "" : `${count(found.length, "op")}, ${count(lit, "buffer")}`;
  redraw();
}

/** Chooses the next or the previous of some bars, going round at the ends. */
function walk(list, step) {
  if (list.length === 0) return;
  const place = list.indexOf(state.selected);
  select(list.at(place < 0 ? Math.min(step, 0) : (place + step) % list.length));
  reveal(state.selected, false);
}

/** Makes a canvas pan, zoom and answer. `find` says what is at a point of it. */
function attach(canvas, find) {
  /** The last x of each pointer that is down. */
  const down = new Map();
  let travelled = 0;
  const under = (event) => (event.offsetX >= GUTTER ? find(event.offsetX, event.offsetY) : null);
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    down.set(event.pointerId, event.offsetX);
    travelled = 0;
  });
  canvas.addEventListener("lostpointercapture", (event) => down.delete(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    const [x, last] = [event.offsetX, down.get(event.pointerId)];
    const hit = last === undefined ? under(event) : null;
    showTip(hit, event.clientX, event.clientY);
    canvas.style.cursor = last !== undefined ? "grabbing" : (hit?.bar ?? hit?.gap) !== undefined ? "pointer" : "grab";
    if (last === undefined) return;
    const other = [...down].find(([id]) => id !== event.pointerId)?.[1];
    if (other === undefined) pan(last - x);
    else zoom(Math.max(20, Math.abs(x - other)) / Math.max(20, Math.abs(last - other)), other);
    travelled += Math.abs(x - last);
    down.set(event.pointerId, x);
  });
  canvas.addEventListener("pointerleave", () => showTip(null));
  canvas.addEventListener("click", (event) => {
    const hit = under(event);
    if (travelled < 4) select(hit?.bar ?? hit?.gap ?? -1);
  });
  canvas.addEventListener("dblclick", () => state.selected >= 0 && reveal(state.selected, true));
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

/** A touchpad's pinch arrives as a wheel with Ctrl. Plain up and down is left to scroll. */
function onWheel(event) {
  const [across, along] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode === 0 ? 1 : 30));
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(-clamp(along, -40, 40) / 100), Math.max(GUTTER, event.offsetX));
  else if (event.shiftKey || Math.abs(across) > Math.abs(along)) pan(across || along);
  else return;
  showTip(null);
  event.preventDefault();
}

const KEYS = [
  [["w", "+", "="], () => zoom(1.5)],
  [["s", "-"], () => zoom(1 / 1.5)],
  [["a", "arrowleft"], () => pan(-plot.width / 8)],
  [["d", "arrowright"], () => pan(plot.width / 8)],
  [["0"], () => show(0, wall)],
  [["f"], () => state.selected >= 0 && reveal(state.selected, true)],
  [["["], () => walk(data.path, -1)],
  [["]"], () => walk(data.path, 1)],
  [["/"], () => byId("search").select()],
];

function onKey(event) {
  const box = byId("search");
  if (event.key === "Escape") {
    box.value = "";
    box.blur();
    search();
    select(-1);
  } else if (event.target === box) {
    if (event.key === "Enter") walk(found, event.shiftKey ? -1 : 1);
  } else if (event.getModifierState("AltGraph") || !(event.ctrlKey || event.metaKey || event.altKey)) {
    const action = KEYS.find(([keys]) => keys.includes(event.key.toLowerCase()))?.[1];
    if (action === undefined) return;
    event.preventDefault();
    showTip(null);
    action();
  }
}

readColours();
showAnswers();
select(-1);
byId("extent").style.height = `${lines.length * ROW}px`;
if (data.planned === 0) ["levels", "arena"].forEach((id) => (byId(id).style.display = "none"));
attach(byId("axis"), () => null);
attach(byId("lanes"), findInLanes);
attach(byId("levels"), findInLevels);
attach(byId("arena"), findInArena);
byId("in").addEventListener("click", () => zoom(2));
byId("out").addEventListener("click", () => zoom(1 / 2));
byId("fit").addEventListener("click", () => show(0, wall));
byId("search").addEventListener("input", search);
byId("scroller").addEventListener("scroll", redraw);
document.addEventListener("keydown", onKey);
new ResizeObserver(redraw).observe(byId("scroller"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  readColours();
  redraw();
});
