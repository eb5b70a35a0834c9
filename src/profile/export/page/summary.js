// Fills in the parts of the page that never change: the heading, the figures, the lists and the legend.

function figureFor({ label: name, value, note, target }) {
  const shown = target === null ? value : button("figure", () => goTo(target), value);
  const notes = note.split(", ").map((part) => element("small", part));
  return element("div", element("dt", name), element("dd", shown, ...notes));
}

function listFor({ title, note, lines: own, more }) {
  const shown = own.map(({ target, name, detail }) => lineFor(target, name, detail));
  return element("section", element("h2", title), element("p", note), ...shown, ...(more === null ? [] : [element("p", more)]));
}

function showSummary() {
  const { title, about, verdict, figures, lists } = data.digest;
  document.title = `${title} – Overlane profile`;
  for (const [id, text] of Object.entries({ title, about, verdict })) byId(id).textContent = text;
  byId("figures").append(...figures.map(figureFor));
  byId("lists").append(...lists.map(listFor));
  const key = (name, style) => element("span", Object.assign(element("i"), { style }), name);
  const kinds = data.kinds.filter((_, kind) => bars.kind.includes(kind));
  byId("legend").append(
    ...kinds.map((kind) => key(kind, `background: var(--${kind.replace(" ", "-")})`)),
    key("critical path", "background: var(--critical); height: 2px"),
  );
}

