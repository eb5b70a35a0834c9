// Finds ops and buffers by name, and steps through them.

/** The choices that the search has found: exact names first, then ops before buffers, then by start. */
let found = [];
/** Which of them the reader last stepped to, or -1. */
let foundPlace = -1;

/** 0 for no match. The higher, the sooner a name is listed. */
function closeness(name, query) {
  if (name.trim() === query) return 3;
  const [folded, wanted] = [name.trim().toLowerCase(), query.toLowerCase()];
  if (folded === wanted) return 2;
  return folded.includes(wanted) ? 1 : 0;
}

function search() {
  const query = byId("search").value.trim();
  const matches = Uint8Array.from(texts, (text) => (query === "" ? 0 : closeness(text, query)));
  const ops = [...starts.keys()].filter((bar) => matches[bars.name[bar]]).sort((a, b) => starts[a] - starts[b]);
  const held = [...buffers.keys()].filter((buffer) => matches[buffers[buffer].name]).sort((a, b) => buffers[a].start - buffers[b].start);
  const rank = ({ bar, buffer }) => matches[bar === undefined ? buffers[buffer].name : bars.name[bar]];
  found = [...ops.map((bar) => ({ bar })), ...held.map((buffer) => ({ buffer }))].sort((a, b) => rank(b) - rank(a));
  foundPlace = -1;
  state.matches = query === "" ? null : matches;
  byId("found").value = query === "" ? "" : `${count(ops.length, "op")}, ${count(held.length, "buffer")}`;
  for (const id of ["previous", "next"]) byId(id).disabled = found.length === 0;
  redraw();
}

/** Goes to the next match for a `step` of 1, and to the previous for -1. */
function stepSearch(step) {
  if (found.length === 0) return;
  foundPlace = stepped(foundPlace, step, found.length);
  byId("found").value = `${foundPlace + 1} of ${found.length}`;
  goTo(found[foundPlace]);
}

function endSearch() {
  byId("search").value = "";
  search();
}

