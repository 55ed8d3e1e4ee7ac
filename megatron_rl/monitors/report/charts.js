"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const short = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));

// Strings become text nodes, so nothing from a run is ever parsed as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  for (const child of children) node.append(child);
  return node;
}

const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2"];
const PHASES = { "time/rollout": "rollout", "time/update": "update", "time/refit": "hand-off" };
const [main] = data.runs;
const metrics = [...new Set(data.runs.flatMap((run) => Object.keys(run.series)))];
const evaluations = metrics.filter((name) => /^eval\/.*\/reward$/.test(name));
// Plotly reads some HTML in labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Charts are drawn as they scroll into view.
const drawWhenSeen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    drawWhenSeen.unobserve(target);
    target.draw();
  }
}, { rootMargin: "300px" });

function chart(title, traces, layout = {}) {
  const plot = element("div", "plot");
  const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, exponentformat: "e" };
  const look = { margin: { l: 8, r: 8, t: 6, b: 24 }, font: { size: 11 }, showlegend: false, hovermode: "x unified" };
  const options = { responsive: true, displayModeBar: false };
  plot.draw = () => Plotly.newPlot(plot, traces, { ...look, xaxis: { ...axis }, yaxis: { ...axis }, ...layout }, options);
  drawWhenSeen.observe(plot);
  return element("div", "chart", element("b", "", title), plot);
}

function curve(metric, title = metric) {
  return chart(title, data.runs.flatMap((run, index) => {
    if (!run.series[metric]) return [];
    const [x, y] = run.series[metric];
    const line = { color: COLOURS[index % COLOURS.length], width: x.length > 200 ? 1 : 2 };
    return [{ x, y, line, name: label(run.name), mode: x.length > 30 ? "lines" : "lines+markers", marker: { size: 5 } }];
  }));
}

function timeChart() {
  const traces = Object.entries(PHASES).filter(([metric]) => main.series[metric]).map(([metric, name], index) => {
    const [x, y] = main.series[metric];
    const share = Math.round((100 * main.totals[metric]) / main.totals["time/step"]);
    const colour = ["#93c5fd", "#1d4ed8", "#f59e0b"][index];
    const shape = x.length > 60 ? { stackgroup: "step", mode: "none", fillcolor: colour } : { type: "bar", marker: { color: colour } };
    return { x, y, name: `${name} ${share}%`, ...shape };
  });
  const legend = { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal", font: { size: 10 } };
  return chart("Where a step's time went, in seconds", traces, { barmode: "stack", showlegend: true, legend });
}

function showOverview() {
  document.title = byId("name").textContent = main.name;
  byId("model").textContent = data.model;
  byId("config").textContent = data.config;
  const change = (metric) => `${short(main.series[metric][1][0])} → ${short(main.series[metric][1].at(-1))}`;
  const figures = [["steps", String(main.steps)]];
  for (const metric of evaluations.filter((name) => main.series[name])) figures.push([`held-out reward, ${metric.slice(5, -7)}`, change(metric)]);
  if (main.series.mean_reward) figures.push(["training reward", change("mean_reward")]);
  if (main.totals["time/step"]) {
    figures.push(["seconds a step", short(main.totals["time/step"] / main.steps)]);
    figures.push(["tokens a second, whole step", short(main.totals["tokens/generated"] / main.totals["time/step"])]);
  }
  byId("figures").append(...figures.map(([name, value]) => element("div", "figure", element("span", "quiet", name), element("b", "", value))));
  for (const [index, run] of data.runs.entries()) {
    if (data.runs.length === 1 && !run.sampled) continue;
    const entry = element("span", "", `● ${run.name}${run.sampled ? ` (sampled evenly from ${run.steps} steps)` : ""}`);
    entry.style.color = COLOURS[index % COLOURS.length];
    byId("legend").append(entry);
  }
  const heldOut = evaluations.map((metric) => curve(metric, `Held-out reward, ${metric.slice(5, -7)}`));
  byId("headline").append(curve("mean_reward", "Training reward"), ...heldOut, curve("mean_traj_length", "Tokens in an episode"), timeChart());
}

function showCurves() {
  const listed = new Set();
  for (const [section, names] of Object.entries(data.sections)) {
    const own = metrics.filter((name) => names.includes(name) || name.startsWith(`${section}/`));
    own.forEach((name) => listed.add(name));
    if (own.length) byId("curves").append(element("h3", "", section), element("div", "charts", ...own.map((name) => curve(name))));
  }
  const rest = metrics.filter((name) => !listed.has(name)).map((name) => curve(name));
  byId("curves").append(element("h3", "", "other"), element("details", "", element("summary", "", `${rest.length} more`), element("div", "charts", ...rest)));
}

showOverview();
showCurves();
