"use strict";
const page = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// One line of JSON for each row, parsed only when that row is shown in detail.
const details = byId("details").textContent.split("\n").filter(Boolean);
const FIRST_ROWS = 200; // sorting and filtering cover all rows; laying them out is what costs
const LONG_CELL = 20; // characters, from which a cell may wrap
const JOINTS = /(?<=[./])|(?=_k\d)/; // of names and ids, where they wrap best
const BOX = { width: 480, height: 270, left: 46, right: 466, top: 18, bottom: 230 };
const MARK_COLOURS = {
  wrong: "var(--bad)",
  "PyTorch's pick": "var(--pick)",
  fastest: "var(--good)",
};
const CURVE_COLOURS = ["#2f6fdb", "#d9730d", "#1c8c4b", "#9a4fd1", "#b08a00", "#0f9aa8"];
const KIND_COLOURS = {
  convolution: "#2f6fdb", layout: "#d9730d", padding: "#9a4fd1", bias: "#1c8c4b", other: "#888888",
  pick: "#2f6fdb", floor: "#2f6fdb", left: "#d9730d", saved: "#1c8c4b",
};
const PASS_COLOURS = { forward: "#0f9aa8", backward_data: "#b08a00", backward_filter: "#c2458c" };
const kindColour = (kind) => KIND_COLOURS[Object.hasOwn(KIND_COLOURS, kind) ? kind : "other"];

function add(parent, tag, text = "", attributes = {}) {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const node = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.textContent = text;
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return parent.appendChild(node);
}

function bytesText(bytes) {
  if (!bytes) return bytes === null ? "-" : "0";
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const size = bytes / 1024 ** power;
  return `${+size.toFixed(size < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const usText = (us) => (us === null ? "-" : us.toFixed(us < 1000 ? 1 : 0));

// Draws the frame. Ticks are [fraction along the axis, label].
function chart(parent, box, xTitle, xTicks, yTitle, yTicks) {
  const viewBox = `0 0 ${box.width} ${box.height}`;
  const svg = add(parent, "svg", "", { viewBox, role: "img", "aria-label": yTitle });
  const x = (fraction) => box.left + 12 + fraction * (box.right - box.left - 24);
  const y = (fraction) => box.bottom - 8 - fraction * (box.bottom - box.top - 16);
  for (const [at, label] of yTicks) {
    add(svg, "line", "", { class: "grid", x1: box.left, x2: box.right, y1: y(at), y2: y(at) });
    add(svg, "text", label, { x: box.left - 6, y: y(at) + 4, "text-anchor": "end" });
  }
  for (const [at, label] of xTicks) {
    add(svg, "text", label, { x: x(at), y: box.bottom + 14, "text-anchor": "middle" });
  }
  add(svg, "text", xTitle, { x: x(0.5), y: box.height - 8, "text-anchor": "middle" });
  add(svg, "text", yTitle, { x: 0, y: 10 });
  return { svg, x, y };
}

const QUARTERS = [0, 0.25, 0.5, 0.75, 1];
const colourOf = (marks) => MARK_COLOURS[Object.keys(MARK_COLOURS).find((m) => marks.includes(m))];

function drawCandidates(points) {
  const times = points.map((p) => p.us);
  const low = Math.min(...times), range = Math.max(Math.max(...times) / low, 1.1);
  const bits = (bytes) => Math.log2(1 + Math.max(bytes, 0));
  const widest = Math.max(10, ...points.map((p) => bits(p.bytes)));
  const xTicks = [0, 10, 15, 20, 25, 30, 35]
    .filter((power) => power <= widest)
    .map((power) => [power / widest, bytesText(power && 2 ** power)]);
  const yTicks = QUARTERS.map((at) => [at, +(low * range ** at).toPrecision(3)]);
  const { svg, x, y } =
    chart(byId("plot"), BOX, "workspace (log scale)", xTicks, "time, us (log scale)", yTicks);
  const legend = new Map();
  const markedOnTop = [...points].sort((a, b) => a.marks.length - b.marks.length);
  for (const { id, us, bytes, marks } of markedOnTop) {
    const cx = x(bits(bytes) / widest), cy = y(Math.log(us / low) / Math.log(range));
    const colour = colourOf(marks), label = marks.join(", ");
    const look = { r: colour ? 6 : 3.5, fill: colour ?? "#8889", "data-mark": label };
    const dot = add(svg, "circle", "", { cx, cy, ...look });
    add(dot, "title", `${id}: ${usText(us)} us, ${bytesText(bytes)}`);
    if (colour) legend.set(label, colour);
  }
  const key = add(svg, "text", "", { x: BOX.right, y: 10, "text-anchor": "end" });
  for (const [label, fill] of legend) add(key, "tspan", `\u25cf ${label}`, { dx: 10, fill });
}

function listCandidates(points) {
  const table = add(byId("candidates"), "table");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  add(head, "th", "candidate");
  for (const name of ["us", "workspace"]) add(head, "th", name, { class: "number" });
  const untimedLast = (a, b) => (a.us === null) - (b.us === null) || a.us - b.us;
  for (const { id, us, bytes, marks } of [...points].sort(untimedLast)) {
    const row = add(body, "tr");
    const name = add(row, "td", id);
    const style = `color:${colourOf(marks) ?? "gray"}`;
    if (marks.length) add(name, "b", marks.join(", "), { style });
    for (const text of [usText(us), bytesText(bytes)]) add(row, "td", text, { class: "number" });
  }
}

function listKernels(kernels) {
  const table = add(byId("plot"), "table", "", { id: "kernels" });
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  const look = (column) => (column > 1 ? { class: "number" } : {});
  ["kernel", "kind", "launches", "us"].forEach((name, i) => add(head, "th", name, look(i)));
  for (const cells of kernels) {
    const row = add(body, "tr");
    cells.forEach((text, i) => add(row, "td", text, look(i)));
    row.children[1].style.color = kindColour(cells[1]);
  }
}

function drawShares() {
  const rank = (kind) => Object.values(KIND_COLOURS).indexOf(kindColour(kind));
  const seen = new Set();
  for (const [label, share, text, parts = []] of page.shares) {
    add(byId("shares"), "span", label);
    const track = add(byId("shares"), "div");
    add(byId("shares"), "span", text, { class: "number" });
    if (share === null) continue;
    const bar = add(track, "div", "", { class: "bar", style: `width:${100 * share}%` });
    for (const [kind, part, partText] of parts.sort((a, b) => rank(a[0]) - rank(b[0]))) {
      const style = `width:${100 * part}%;background:${kindColour(kind)}`;
      add(bar, "div", "", { style, title: `${kind}: ${partText}`, "data-kind": kind });
      seen.add(kind);
    }
  }
  for (const kind of [...seen].sort((a, b) => rank(a) - rank(b))) {
    add(byId("kinds"), "span", `\u25a0 ${kind}`, { style: `color:${kindColour(kind)}` });
  }
}

// Whole powers of ten around the values.
function logAxis(values) {
  const powers = values.map(Math.log10);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b))));
  const at = (value) => (Math.log10(value) - low) / (high - low);
  const marks = [...Array(high - low + 1).keys()].map((i) => +(10 ** (low + i)).toPrecision(1));
  return { at, low: 10 ** low, high: 10 ** high, ticks: marks.map((mark) => [at(mark), mark]) };
}

function drawRoofline({ dots, roofs, caption }) {
  const ridge = (roof) => roof.tflops / roof.tbps;
  const across = logAxis([...dots.map((dot) => dot.intensity), ...roofs.map(ridge)]);
  const ends = roofs.flatMap((roof) => [roof.tflops, roof.tbps * across.low]);
  const up = logAxis([...dots.map((dot) => dot.tflops), ...ends]);
  const { svg, x, y } = chart(
    byId("roofline"), BOX, "FLOP for each byte (log scale)", across.ticks,
    "TFLOP/s (log scale)", up.ticks);
  const place = (intensity, tflops) => [x(across.at(intensity)), y(up.at(tflops))];
  for (const roof of roofs) {
    const corners = [
      place(across.low, roof.tbps * across.low),
      place(ridge(roof), roof.tflops),
      place(across.high, roof.tflops),
    ];
    add(add(svg, "polyline", "", { class: "roof", points: corners.join(" ") }), "title", roof.label);
  }
  for (const dot of dots) {
    const [cx, cy] = place(dot.intensity, dot.tflops), r = 2.5 + 12 * Math.sqrt(dot.share);
    const look = { cx, cy, r, fill: PASS_COLOURS[dot.pass_], "data-index": dot.row };
    const circle = add(svg, "circle", "", look);
    add(circle, "title", `${dot.label}: ${+dot.tflops.toPrecision(3)} TFLOP/s`);
    circle.onclick = () => showDetail(dot.row);
  }
  const key = add(byId("roofline"), "p", "", { class: "key" });
  for (const [pass, colour] of Object.entries(PASS_COLOURS)) {
    const used = dots.some((dot) => dot.pass_ === pass);
    if (used) add(key, "span", `\u25cf ${pass}`, { style: `color:${colour}` });
  }
  add(byId("roofline"), "p", caption, { class: "quiet" });
}

function drawCurves() {
  const points = page.curves.flatMap((curve) => curve.points);
  const labels = [...new Set(points.map((p) => p.x))];
  const numeric = labels.every((label) => isFinite(label));
  if (numeric) labels.sort((a, b) => a - b);
  const along = (label) => labels.indexOf(label) / Math.max(labels.length - 1, 1);
  const slowest = Math.max(...points.map((p) => p.us));
  const step = 10 ** Math.floor(Math.log10(slowest / 4));
  const tick = [1, 2, 5, 10].map((n) => n * step).find((size) => 5 * size >= slowest) ?? 10 * step;
  const steps = Math.ceil(slowest / tick), top = steps * tick;
  const yTicks = [...Array(steps + 1).keys()].map((i) => [i / steps, +(i * tick).toPrecision(3)]);
  const shown = labels.filter((_, i) => i % Math.ceil(labels.length / 20) === 0);
  const xTicks = shown.map((label) => [along(label), label]);
  const box = { ...BOX, width: 1100, right: 1070, height: 320, bottom: 280 };
  const { svg, x, y } = chart(byId("plot"), box, page.axis, xTicks, "time, us", yTicks);
  const key = add(byId("plot"), "p", "", { class: "key" });
  page.curves.forEach((curve, index) => {
    const fill = CURVE_COLOURS[index % CURVE_COLOURS.length];
    const ordered = [...curve.points].sort((a, b) => along(a.x) - along(b.x));
    const places = ordered.map((p) => [x(along(p.x)), y(p.us / top)]);
    add(svg, "polyline", "", { points: places.join(" "), fill: "none", stroke: fill });
    ordered.forEach((point, i) => {
      const [cx, cy] = places[i];
      const dot = point.switch
        ? add(svg, "path", "", { d: `M${cx} ${cy - 6}l6 6-6 6-6-6z`, fill, "data-mark": "switch" })
        : add(svg, "circle", "", { cx, cy, r: 3, fill });
      add(dot, "title", `${page.axis}=${point.x}: ${point.id}, ${usText(point.us)} us`);
      const ring = { r: 10, fill: "none", stroke: "var(--bad)", "data-mark": "jump" };
      if (point.jump) add(svg, "circle", "", { cx, cy, ...ring });
    });
    if (curve.name) add(key, "span", `\u25cf ${curve.name}`, { style: `color:${fill}` });
  });
  add(key, "span", "\u25c6 the pick switches");
  add(key, "span", "\u25ef the time jumps", { style: "color:var(--bad)" });
}

const view = { column: null, direction: 1, limit: FIRST_ROWS, chosen: 0 };
const cellText = (cell) => (Array.isArray(cell) ? cell[0] : cell);
const collator = new Intl.Collator("en", { numeric: true });

// Cells that lack their number go last, whichever way the column is sorted.
function compareRows(first, second) {
  const a = page.rows[first][view.column], b = page.rows[second][view.column];
  if (!Array.isArray(a) || !Array.isArray(b)) {
    return view.direction * collator.compare(cellText(a), cellText(b));
  }
  return (a[1] === null) - (b[1] === null) || view.direction * (a[1] - b[1]);
}

function showDetail(index) {
  if (!details[index]) return;
  const detail = JSON.parse(details[index]);
  view.chosen = index;
  for (const row of document.querySelectorAll("[data-index]")) {
    row.classList.toggle("chosen", +row.dataset.index === index);
  }
  const points = detail.points
    .map(([place, us, bytes, ...marks]) => ({ id: page.ids[place], us, bytes, marks }));
  const timed = points.filter((point) => point.us !== null);
  for (const id of ["plot", "candidates"]) byId(id).replaceChildren();
  add(byId("plot"), "h2", detail.title);
  if (timed.length) drawCandidates(timed);
  if (points.length) listCandidates(points);
  for (const line of detail.lines) add(byId("plot"), "p", line);
  if (detail.kernels?.length) listKernels(detail.kernels);
  if (!detail.command) return;
  const command = add(byId("plot"), "pre");
  for (const option of detail.command.split(/ (?=--)/)) {
    if (command.firstChild) command.append(" ");
    add(command, "span", option);
  }
}

function drawRows() {
  const wanted = byId("filter").value.toLowerCase();
  const matches = (cell) => cellText(cell).toLowerCase().includes(wanted);
  const order = [...page.rows.keys()].filter((i) => page.rows[i].some(matches));
  if (view.column !== null) order.sort(compareRows);
  const body = document.createDocumentFragment();
  for (const index of order.slice(0, view.limit)) {
    const row = add(body, "tr", "", { "data-index": index });
    if (details.length) row.tabIndex = 0;
    if (details.length && index === view.chosen) row.className = "chosen";
    for (const cell of page.rows[index]) {
      const look = Array.isArray(cell) ? "number" : cell.length > LONG_CELL ? "long" : "";
      const node = add(row, "td", "", { class: look });
      for (const part of look === "long" ? cell.split(JOINTS) : [cellText(cell)]) {
        if (node.firstChild) add(node, "wbr");
        node.append(part);
      }
    }
  }
  byId("rows").replaceChildren(body);
  byId("more").hidden = order.length <= view.limit;
  const count = `Showing ${Math.min(order.length, view.limit)} of ${page.rows.length} rows.`;
  const hint = details.length ? "a row for its details, or " : "";
  byId("count").textContent = `${count} Click ${hint}a heading to sort.`;
}

function sortBy(column, direction) {
  Object.assign(view, { column, direction });
  const headings = byId("head").children;
  for (const heading of headings) heading.removeAttribute("aria-sort");
  headings[column].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
}

page.columns.forEach((name, column) => {
  const numeric = Array.isArray(page.rows[0]?.[column]);
  const heading = add(byId("head"), "th", name, { class: numeric ? "number" : "", tabindex: 0 });
  heading.onclick = () => {
    sortBy(column, view.column === column ? -view.direction : 1);
    drawRows();
  };
  if (page.sorted_by && name === page.sorted_by) sortBy(column, -1);
});
drawShares();
if (page.roofline) drawRoofline(page.roofline);
byId("filter").oninput = drawRows;
byId("more").onclick = () => {
  view.limit = Infinity;
  drawRows();
};
byId("rows").onclick = (event) => showDetail(+event.target.closest("tr")?.dataset.index);
document.querySelector(".scroll").onkeydown = (event) => {
  if (event.key === "Enter") event.target.click();
};
drawRows();
showDetail(+byId("rows").firstChild?.dataset.index);
if (page.curves.length) drawCurves();
