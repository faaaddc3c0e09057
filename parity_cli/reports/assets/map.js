// Error over limit as a grid of shades. A dot marks each cell that is over.

const MOST_COLUMN_LABELS = 8;

widgets.map = (host, { axis, rows, columns, shades, measure, cells }) => {
  const hint = "Point at a cell for its figure.";
  const readout = element("p", { className: "quiet readout" }, hint);
  const stride = Math.ceil(columns.length / MOST_COLUMN_LABELS);
  const grid = element("div", { className: "heat", onpointerleave: () => (readout.textContent = hint) });
  grid.style.gridTemplateColumns = `max-content repeat(${columns.length}, minmax(5px, 48px))`;

  grid.append(
    element("b", {}, axis),
    ...columns.map((name, index) => element("b", {}, index % stride ? "" : name.split(" ")[0])),
  );
  rows.forEach((name, row) => {
    const marks = cells[row].map((cell, column) => {
      if (cell === null) return element("i");
      const [shade, figure] = cell;
      const text = `${name}, ${axis} ${columns[column]}: ${measure} ${figure}`;
      return element("i", { className: `shade-${shade}`, onpointerenter: () => (readout.textContent = text) });
    });
    grid.append(element("span", {}, ...breakable(name)), ...marks);
  });

  const key = shades.map((name, shade) =>
    element("span", {}, element("i", { className: `shade-${shade}` }), name),
  );
  host.append(grid, element("p", { className: "quiet controls key" }, ...key), readout);
};
