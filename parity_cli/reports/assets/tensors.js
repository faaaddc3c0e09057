// The table of tensors: sortable, filterable, and folded so that one row stands for all layers.

const PAGE_ROWS = 25;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** What was not measured sorts below every figure, and NaN as the worst of them. */
function figureColumn(title, field, { format = formatNumber, worst = 1 } = {}) {
  const key = (row) => {
    const value = toNumber(row[field]);
    return value === null ? -Infinity : Number.isNaN(value) ? Infinity : value * worst;
  };
  return {
    title,
    field,
    className: "number",
    direction: worst > 0 ? "descending" : "ascending",
    content: (row) => [format(row[field])],
    compare: (a, b) => (key(a) < key(b)) - (key(a) > key(b)),
  };
}

function textColumn(title, field, className, nodes = (text) => [text]) {
  const compare = (a, b) => byName(a[field], b[field]);
  return { title, field, className, direction: "ascending", content: (row) => nodes(row[field]), compare };
}

function badge(verdict) {
  return [element("span", { className: `badge ${verdict.toLowerCase()}` }, verdict)];
}

function formatTimesLimit(ratio) {
  if (typeof ratio !== "number") return ratio === null ? "–" : "over";
  const text = formatNumber(ratio);
  return ratio > 1 && text === "1" ? ">1×" : `${text}×`;
}

// `compare` puts rows in a column's own `direction`, which its first click gives.
const TENSOR_COLUMNS = [
  {
    ...textColumn("Verdict", "verdict", "", badge),
    direction: "descending",
    compare: (a, b) => a.rank - b.rank,
  },
  textColumn("Tensor", "name", "name", breakable),
  textColumn("Where", "context", "quiet"),
  figureColumn("Error / limit", "overLimit", { format: formatTimesLimit }),
  figureColumn("Rel. L2", "relL2"),
  figureColumn("Max abs", "maxAbs"),
  figureColumn("PCC", "pcc", { format: (value) => formatNumber(value, 7), worst: -1 }),
  textColumn("Type", "kind", "quiet whole"),
  textColumn("Worst element", "worst", "quiet whole"),
];

function unpackTensors({ rows, texts }) {
  return rows.map(([name, family, verdict, overLimit, relL2, maxAbs, pcc, context, kind, worst], rank) => ({
    ...{ rank, name, family, overLimit, relL2, maxAbs, pcc, worst },
    ...{ verdict: texts[verdict], context: texts[context], kind: texts[kind] },
  }));
}

class TensorTable {
  constructor(host, data) {
    this.rows = unpackTensors(data);
    this.total = data.total;
    const tells = ({ field }) =>
      field === "context"
        ? new Set(this.rows.map((row) => row.context)).size > 1
        : this.rows.some((row) => row[field] !== null && row[field] !== "");
    this.columns = TENSOR_COLUMNS.filter(tells);
    this.sorting = { column: TENSOR_COLUMNS[0], reversed: false };
    this.opened = new Set();
    this.limit = PAGE_ROWS;

    const oninput = () => this.draw();
    this.filter = element("input", { type: "search", placeholder: "Filter by name", oninput });
    this.filter.ariaLabel = "Filter tensors by name";
    this.fold = element("input", { type: "checkbox", checked: this.rows.length > PAGE_ROWS, oninput });
    this.troubled = element("input", { type: "checkbox", oninput });
    this.headers = this.columns.map((column) => this.header(column));
    this.body = element("tbody");
    this.footer = element("p", { className: "quiet" });
    const head = element("thead", {}, element("tr", {}, ...this.headers));
    const controls = [
      this.filter,
      element("label", {}, this.fold, " Fold layers"),
      element("label", {}, this.troubled, " Hide passing"),
    ];
    host.append(
      element("div", { className: "controls" }, ...controls),
      element("div", { className: "scroll" }, element("table", {}, head, this.body)),
      this.footer,
    );
    this.draw();
  }

  header(column) {
    const onclick = () => {
      const reversed = this.sorting.column === column && !this.sorting.reversed;
      this.sorting = { column, reversed };
      this.draw();
    };
    const className = column.className === "number" ? "number" : "";
    return element("th", { className }, element("button", { className: "plain", onclick }, column.title));
  }

  matching() {
    const words = this.filter.value.toLowerCase().split(/\s+/);
    const wanted = (row) => {
      const text = `${row.name} ${row.context}`.toLowerCase();
      return words.every((word) => text.includes(word)) && !(this.troubled.checked && row.verdict === "PASS");
    };
    return this.rows.filter(wanted);
  }

  /** Lines to show. A family is led by its worst row, and sorted by that row's figures. */
  lines(rows) {
    const { column, reversed } = this.sorting;
    const compare = (a, b) => column.compare(a, b) * (reversed ? -1 : 1);
    const families = new Map();
    for (const row of rows) {
      const key = this.fold.checked ? row.family : row.rank;
      if (!families.has(key)) families.set(key, []);
      families.get(key).push(row);
    }
    return [...families.values()]
      .sort((a, b) => compare(a[0], b[0]))
      .flatMap((family) => {
        const members = this.opened.has(family[0].family) ? family.slice(1).sort(compare) : [];
        return [{ row: family[0], family }, ...members.map((row) => ({ row }))];
      });
  }

  draw() {
    const rows = this.matching();
    const lines = this.lines(rows);
    this.body.replaceChildren(...lines.slice(0, this.limit).map((line) => this.tableRow(line)));
    this.columns.forEach((column, index) => {
      const descending = (column.direction === "descending") !== this.sorting.reversed;
      const direction = descending ? "descending" : "ascending";
      this.headers[index].ariaSort = column === this.sorting.column ? direction : null;
    });
    this.footer.textContent = `${formatCount(rows.length)} of ${formatCount(this.total)} tensors. `;
    if (this.rows.length < this.total) {
      this.footer.append(`This page holds the worst ${formatCount(this.rows.length)}, --json all. `);
    }
    if (lines.length > this.limit) {
      const text = `Show more of the ${formatCount(lines.length)} rows`;
      this.footer.append(this.link(text, () => (this.limit *= 4)));
    }
  }

  tableRow({ row, family }) {
    const cells = this.columns.map((column) => {
      const cell = element("td", { className: column.className }, ...column.content(row));
      if (column.field === "name" && family?.length > 1) cell.append(" ", this.opener(family));
      return cell;
    });
    return element("tr", { className: family ? "" : "member" }, ...cells);
  }

  opener(family) {
    const key = family[0].family;
    const open = this.opened.has(key);
    const failing = family.filter((row) => row.verdict === "FAIL").length;
    const tally = `worst of ${formatCount(family.length)}${failing ? `, ${formatCount(failing)} failing` : ""}`;
    const button = this.link(`${open ? "▾" : "▸"} ${tally}`, () => this.opened[open ? "delete" : "add"](key));
    button.ariaExpanded = open;
    return button;
  }

  link(text, change) {
    const onclick = () => {
      change();
      this.draw();
    };
    return element("button", { className: "plain link", onclick }, text);
  }
}

widgets.tensors = (host, data) => new TensorTable(host, data);
