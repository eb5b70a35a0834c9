// Turns the pointer, the wheel and the keys into choices and changes of view, and starts the page.

/** How many pixels a pointer may miss by. */
const REACH = { touch: 10, other: 3 };

function walkPath(step) {
  if (data.path.length === 0) return;
  goTo({ bar: data.path[stepped(pathPlace[state.chosen?.bar] ?? -1, step, data.path.length)] });
}

function goToPeak() {
  if (peak !== null) goTo({ level: peak.level });
}

/** Makes a canvas pan, zoom and answer. `find` says what is at a point of it. */
function attach(canvas, find) {
  /** The last x of each pointer that is down. */
  const down = new Map();
  let travelled = 0;
  const under = ({ offsetX, offsetY, pointerType }) => {
    const reach = REACH[pointerType] ?? REACH.other;
    return offsetX >= GUTTER - reach ? find(Math.max(GUTTER, offsetX), offsetY, reach) : null;
  };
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
    canvas.style.cursor = last !== undefined ? "grabbing" : hit !== null ? "pointer" : "grab";
    if (last === undefined) return;
    const other = [...down].find(([id]) => id !== event.pointerId)?.[1];
    if (other === undefined) pan(last - x);
    else zoomAt(Math.max(20, Math.abs(x - other)) / Math.max(20, Math.abs(last - other)), other);
    travelled += Math.abs(x - last);
    down.set(event.pointerId, x);
  });
  canvas.addEventListener("pointerleave", () => showTip(null));
  canvas.addEventListener("click", (event) => {
    // The first click of a double click has chosen, and may have scrolled the page.
    if (travelled >= 4 || event.detail > 1) return;
    choose(under(event));
    // In a narrow window the details open over the bottom of the page.
    const isCovered = document.elementFromPoint(event.clientX, event.clientY + ROW)?.closest("#details");
    if (isCovered && state.chosen !== null) scrollToChart(state.chosen);
  });
  canvas.addEventListener("dblclick", fitChoice);
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

/** A touchpad's pinch arrives as a wheel with Ctrl. Plain up and down is left to scroll. */
function onWheel(event) {
  const [across, along] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode === 0 ? 1 : 30));
  if (event.ctrlKey || event.metaKey) zoomAt(Math.exp(-clamp(along, -40, 40) / 100), Math.max(GUTTER, event.offsetX));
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
  [["f"], fitChoice],
  [["p"], goToPeak],
  [["["], () => walkPath(-1)],
  [["]"], () => walkPath(1)],
  [["/"], () => byId("search").select()],
];

function onKey(event) {
  if (event.isComposing) return;
  const isTyping = event.target === byId("search");
  const leaveBox = () => isTyping && byId("charts").focus({ preventScroll: true });
  if (event.key === "Escape") {
    if (isTyping || state.matches !== null) endSearch();
    else choose(null);
    leaveBox();
  } else if (event.key === "Enter") {
    if (event.target instanceof HTMLButtonElement || found.length === 0) return;
    // Out of the box, the other keys act on what was found.
    leaveBox();
    stepSearch(event.shiftKey ? -1 : 1);
  } else if (isTyping) {
    return;
  } else if (event.getModifierState("AltGraph") || !(event.ctrlKey || event.metaKey || event.altKey)) {
    const action = KEYS.find(([keys]) => keys.includes(event.key.toLowerCase()))?.[1];
    if (action === undefined) return;
    event.preventDefault();
    showTip(null);
    action();
  }
}

readColours();
showSummary();
choose(null);
search();
byId("scroller").style.setProperty("--lanes", `${lines.length * ROW}px`);
byId("memory").hidden = peak === null;
attach(byId("axis"), () => null);
attach(byId("lanes"), findInLanes);
attach(byId("levels"), findInLevels);
attach(byId("arena"), findInArena);
byId("in").addEventListener("click", () => zoom(2));
byId("out").addEventListener("click", () => zoom(1 / 2));
byId("fit").addEventListener("click", () => show(0, wall));
byId("peak").addEventListener("click", goToPeak);
byId("search").addEventListener("input", search);
byId("previous").addEventListener("click", () => stepSearch(-1));
byId("next").addEventListener("click", () => stepSearch(1));
byId("scroller").addEventListener("scroll", redraw);
document.addEventListener("keydown", onKey);
new ResizeObserver(redraw).observe(byId("scroller"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  readColours();
  redraw();
});
