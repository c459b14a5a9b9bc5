"use strict";
const page = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const FIRST_ROWS = 1000; // sorting and filtering cover all rows; laying them out is what costs
const BOX = { width: 620, height: 300, left: 58, right: 596, top: 16, bottom: 258 };
const MARK_COLOURS = { "PyTorch's pick": "var(--pick)", fastest: "var(--good)", wrong: "var(--bad)" };
const CURVE_COLOURS = ["#2f6fdb", "#d9730d", "#1c8c4b", "#9a4fd1", "#b08a00", "#0f9aa8"];

function add(parent, tag, text = "", attributes = {}) {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.textContent = text;
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return parent.appendChild(node);
}

function bytesText(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// Draws the frame. Ticks are [fraction along the axis, label].
function chart(xTitle, xTicks, yTitle, yTicks) {
  const svg = add(byId("plot"), "svg", "", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img" });
  const x = (fraction) => BOX.left + 12 + fraction * (BOX.right - BOX.left - 24);
  const y = (fraction) => BOX.bottom - 8 - fraction * (BOX.bottom - BOX.top - 16);
  for (const [at, label] of yTicks) {
    add(svg, "line", "", { class: "grid", x1: BOX.left, x2: BOX.right, y1: y(at), y2: y(at) });
    add(svg, "text", label, { x: BOX.left - 6, y: y(at) + 4, "text-anchor": "end" });
  }
  for (const [at, label] of xTicks) add(svg, "text", label, { x: x(at), y: BOX.bottom + 14, "text-anchor": "middle" });
  add(svg, "text", xTitle, { x: x(0.5), y: BOX.height - 8, "text-anchor": "middle" });
  add(svg, "text", yTitle, { x: 0, y: 10 });
  return { svg, x, y };
}

const QUARTERS = [0, 0.25, 0.5, 0.75, 1];

function drawCandidates(points) {
  const times = points.map((p) => p.us);
  const low = Math.min(...times), range = Math.max(Math.max(...times) / low, 1.1);
  const widest = Math.log2(1 + Math.max(1024, ...points.map((p) => p.bytes)));
  const xTicks = [0, 10, 20, 30].filter((bits) => bits <= widest).map((bits) => [bits / widest, bits ? bytesText(2 ** bits) : "0"]);
  const yTicks = QUARTERS.map((at) => [at, +(low * range ** at).toPrecision(3)]);
  const { svg, x, y } = chart("workspace (log scale)", xTicks, "time, us (log scale)", yTicks);
  for (const point of [...points].sort((a, b) => !!a.mark - !!b.mark)) {
    const cx = x(Math.log2(1 + point.bytes) / widest), cy = y(Math.log(point.us / low) / Math.log(range));
    const fill = MARK_COLOURS[point.mark] ?? "#8889";
    const dot = add(svg, "circle", "", { cx, cy, r: point.mark ? 6 : 4, fill, "data-mark": point.mark });
    add(dot, "title", `${point.id}: ${point.us} us, ${bytesText(point.bytes)}`);
    const right = cx > BOX.width / 2, dy = point.mark === "fastest" ? 14 : -7;
    if (point.mark) add(svg, "text", point.mark, { x: cx + (right ? -8 : 8), y: cy + dy, "text-anchor": right ? "end" : "start", style: `fill:${fill}` });
  }
}

function drawCurves() {
  const points = page.curves.flatMap((curve) => curve.points);
  const labels = [...new Set(points.map((p) => p.x))];
  if (labels.every((label) => !isNaN(label))) labels.sort((a, b) => a - b);
  const along = (label) => labels.indexOf(label) / Math.max(labels.length - 1, 1);
  const slowest = Math.max(...points.map((p) => p.us));
  const shown = labels.filter((_, i) => i % Math.ceil(labels.length / 12) === 0);
  const { svg, x, y } = chart(page.axis, shown.map((l) => [along(l), l]), "time, us", QUARTERS.map((at) => [at, +(at * slowest).toPrecision(3)]));
  page.curves.forEach((curve, index) => {
    const colour = CURVE_COLOURS[index % CURVE_COLOURS.length];
    const places = curve.points.map((p) => [x(along(p.x)), y(p.us / slowest)]);
    add(svg, "polyline", "", { points: places.join(" "), fill: "none", stroke: colour });
    curve.points.forEach((point, i) => {
      const [cx, cy] = places[i];
      const dot = point.switch
        ? add(svg, "path", "", { d: `M${cx} ${cy - 6}l6 6-6 6-6-6z`, fill: colour, "data-mark": "switch" })
        : add(svg, "circle", "", { cx, cy, r: 3, fill: colour });
      add(dot, "title", `${page.axis}=${point.x}: ${point.id}, ${point.us} us`);
      if (point.jump) add(svg, "circle", "", { cx, cy, r: 10, fill: "none", stroke: "var(--bad)", "data-mark": "jump" });
    });
    if (curve.name) add(byId("plot"), "p", `\u25cf ${curve.name}`, { style: `color:${colour}` });
  });
}

const view = { column: null, direction: 1, limit: FIRST_ROWS, chosen: 0 };
const cellText = (cell) => (Array.isArray(cell) ? cell[0] : cell);
const collator = new Intl.Collator("en", { numeric: true });

function compareCells(a, b) {
  if (!Array.isArray(a) || !Array.isArray(b)) return collator.compare(cellText(a), cellText(b));
  return (a[1] ?? -1) - (b[1] ?? -1);
}

function showDetail(index) {
  const detail = page.details[index];
  if (!detail) return;
  view.chosen = index;
  for (const row of byId("rows").children) row.classList.toggle("chosen", +row.dataset.index === index);
  byId("plot").replaceChildren();
  add(byId("plot"), "h2", detail.title);
  if (detail.points.length) drawCandidates(detail.points);
  for (const line of detail.lines) add(byId("plot"), "p", line);
  if (detail.command) add(byId("plot"), "pre", detail.command);
}

function drawRows() {
  const wanted = byId("filter").value.toLowerCase();
  const order = [...page.rows.keys()].filter((i) => page.rows[i].some((cell) => cellText(cell).toLowerCase().includes(wanted)));
  if (view.column !== null) order.sort((a, b) => view.direction * compareCells(page.rows[a][view.column], page.rows[b][view.column]));
  const body = document.createDocumentFragment();
  for (const index of order.slice(0, view.limit)) {
    const row = add(body, "tr", "", { "data-index": index, class: index === view.chosen && page.details.length ? "chosen" : "" });
    for (const cell of page.rows[index]) add(row, "td", cellText(cell), Array.isArray(cell) ? { class: "number" } : {});
  }
  byId("rows").replaceChildren(body);
  byId("more").hidden = order.length <= view.limit;
  const hint = page.details.length ? " Click a row for its detail, and a heading to sort." : "";
  byId("count").textContent = `Showing ${Math.min(order.length, view.limit)} of ${page.rows.length} rows.${hint}`;
}

page.columns.forEach((name, column) => {
  const heading = add(byId("head"), "th", name, { class: Array.isArray(page.rows[0]?.[column]) ? "number" : "" });
  heading.onclick = () => {
    view.direction = view.column === column ? -view.direction : 1;
    view.column = column;
    for (const other of byId("head").children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    drawRows();
  };
});
for (const [label, share, text] of page.shares) {
  const largest = Math.max(...page.shares.map((entry) => entry[1]));
  add(byId("shares"), "span", label);
  add(add(byId("shares"), "div"), "div", "", { class: "bar", style: `width:${(100 * share) / largest}%` });
  add(byId("shares"), "span", text, { class: "number" });
}
byId("filter").oninput = drawRows;
byId("more").onclick = () => {
  view.limit = Infinity;
  drawRows();
};
byId("rows").onclick = (event) => showDetail(+event.target.closest("tr").dataset.index);
drawRows();
showDetail(0);
if (page.curves.length) drawCurves();
