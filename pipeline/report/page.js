// Draws the charts of page.py with Plotly, each when it first comes near the screen.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in a label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const time = (ms) => new Date(ms).toISOString().slice(0, 19);

// A card that has periods of its own, as each model has in `inferlog ui`, overrides those of the page.
function overTime(chart, card, layout) {
  const { starts, length, marks } = { ...data, ...card }, byDay = length >= 864e5;
  const colours = css("colours").split(" "), half = length / 2, x = starts.map(time);
  const [first, last] = [Math.min(...starts), Math.max(...starts)];
  const steps = Math.ceil((last - first + 1) / length / 5);
  Object.assign(layout.xaxis, {
    type: "date", range: [time(first - half), time(last + half)], tick0: time(first), dtick: steps * length,
    tickformat: byDay ? "%-d %b" : "%H:%M", hoverformat: byDay ? "%a %-d %b %Y" : "%H:%M",
  });
  layout.shapes = marks.map(([from, to]) => ({
    type: "rect", yref: "paper", y0: 0, y1: 1, x0: time(starts[from] - half), x1: time(starts[to] + half),
    fillcolor: css("mark"), opacity: 0.14, line: { width: 0 }, layer: "below",
  }));
  if (chart.early?.length) {
    const [x0, x1] = [time(starts[chart.early[0]] - half), time(starts[chart.early.at(-1)] + half)];
    layout.shapes.push({
      type: "rect", yref: "paper", y0: 0, y1: 1, x0, x1, fillcolor: css("usual"), opacity: 0.25, line: { width: 0 },
      layer: "below", showlegend: true, name: "too early to judge",
    });
    layout.showlegend = true;
  }
  if (chart.type === "band" || chart.free) layout.yaxis.rangemode = "normal";
  if (chart.free) layout.yaxis.autorangeoptions = { clipmax: chart.unit === "%" ? 100 : 1 };
  if (chart.series.every(([, y]) => y.every((value) => !value))) layout.yaxis.range = [0, 1];
  if (chart.type === "stack") Object.assign(layout, { barmode: "stack", showlegend: true });
  if (chart.type === "band") layout.showlegend = Boolean(chart.legend);
  const traces = chart.series.map(([name, y], at) => {
    const colour = colours[chart.type === "band" ? 0 : at % colours.length], own = { name: plain(name), x, y };
    if (chart.type === "bars" || chart.type === "stack") {
      const opacity = x.map((_, n) => (chart.pale?.includes(n) ? 0.4 : 1));
      return { ...own, type: "bar", width: 0.8 * length, marker: { color: colour, opacity } };
    }
    if (chart.type === "band" && at !== 1) {
      const fill = { fill: at ? "tonexty" : "none", fillcolor: colour + "30" };
      // Plotly tangles a fill between lines that have gaps.
      return { ...own, ...fill, connectgaps: true, mode: "lines", line: { width: 0, color: colour }, showlegend: false };
    }
    return { ...own, mode: "lines+markers", cliponaxis: false, line: { width: 2, color: colour }, marker: { size: x.length > 45 ? 2 : 5 } };
  });
  if (chart.estimate) {
    const [at, y, low, high] = [0, 1, 2, 3].map((n) => chart.estimate.map((point) => point[n]));
    traces.push({
      name: "estimate", x: at.map((n) => x[n]), y, mode: "markers", marker: { color: colours[1], size: 6, symbol: "diamond-open" },
      error_y: { array: high.map((end, n) => end - y[n]), arrayminus: low.map((end, n) => y[n] - end), color: colours[1], thickness: 1.2, width: 3 },
    });
  }
  return chart.type === "band" ? [traces[0], traces[2], traces[1]] : traces;
}

// The last series is the one of interest. Before it comes the usual one, if there is one.
const sideColour = (chart, at) => (at < chart.series.length - 1 ? css("usual") : css("colours").split(" ")[0]);

function histogram(chart, card, layout) {
  const x = chart.series[0][1].map((_, at) => chart.from + (at + 0.5) * chart.step), half = chart.step / 2;
  Object.assign(layout, { showlegend: true, bargap: 0.06 });
  layout.xaxis.range = [x[0] - half, x.at(-1) + half];
  return chart.series.map(([name, y], at) => {
    const color = sideColour(chart, at);
    if (!at) return { name, x, y, type: "bar", marker: { color } };
    // A step beyond each end draws the outer bins in full.
    const steps = { x: [x[0] - chart.step, ...x, x.at(-1) + chart.step], y: [0, ...y, 0] };
    return { name, ...steps, mode: "lines", line: { color, width: 2, shape: "hvh" }, fill: "tozeroy", fillcolor: color + "22" };
  });
}

function shares(chart, card, layout) {
  const y = chart.x.map((_, at) => at), spare = Math.max(4 - y.length, 0) / 2 + 0.5;
  const labels = { tickvals: y, ticktext: chart.x.map(plain), range: [y.length - 1 + spare, -spare], ticklabelstandoff: 6 };
  Object.assign(layout, { showlegend: true, bargap: 0.25, hovermode: "y unified" });
  [layout.xaxis, layout.yaxis] = [layout.yaxis, { ...layout.xaxis, ...labels }];
  return chart.series.map(([name, x], at) => ({ name, x, y, type: "bar", orientation: "h", marker: { color: sideColour(chart, at) } }));
}

// On paper a chart has this size, as page.css says too. The size of the paper is not known until it is too late.
const PRINTED = { width: 330, height: 170 };

function draw(article, isPrinted = false) {
  const card = data.cards[article.id.slice(1)];
  article.querySelectorAll("figure").forEach((figure, at) => {
    const chart = card.charts[at], axis = { fixedrange: true, automargin: true, zeroline: false, minexponent: 7 };
    const layout = {
      ...(isPrinted && PRINTED),
      margin: { l: 8, r: 10, t: 10, b: 8 }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { family: "system-ui, sans-serif", size: 11, color: css("soft") }, dragmode: false,
      xaxis: { ...axis, showgrid: false, linecolor: css("line") },
      yaxis: { ...axis, gridcolor: css("line"), ticksuffix: chart.unit, rangemode: "tozero", nticks: 5, ticklabelstandoff: 4 },
      showlegend: chart.series.length > 1 || Boolean(chart.legend),
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
      hovermode: "x unified", hoverlabel: { bgcolor: css("card"), bordercolor: css("line"), font: { color: css("text") } },
    };
    const traces = ({ histogram, shares }[chart.type] ?? overTime)(chart, card, layout);
    Plotly.newPlot(figure, traces, layout, { displayModeBar: false, responsive: !isPrinted });
    if (isPrinted) figure.querySelectorAll(".main-svg").forEach((svg) => svg.setAttribute("viewBox", `0 0 ${PRINTED.width} ${PRINTED.height}`));
  });
}

function start() {
  const articles = [...document.querySelectorAll("article")];
  const watcher = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      draw(target);
    }
  }, { rootMargin: "400px" });
  // An observer waits for a frame, which a headless browser may never paint.
  const isNear = ({ top, bottom }) => bottom > 0 && top < innerHeight;
  const watch = () => articles.forEach((one) => (isNear(one.getBoundingClientRect()) ? draw(one) : watcher.observe(one)));
  watch();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => document.documentElement.classList.contains("printed") || watch());
  let closed = [];
  addEventListener("beforeprint", () => {
    document.documentElement.classList.add("printed");
    watcher.disconnect();
    closed = [...document.querySelectorAll("details:not([open])")];
    closed.forEach((one) => (one.open = true));
    articles.forEach((one) => draw(one, true));
  });
  addEventListener("afterprint", () => {
    document.documentElement.classList.remove("printed");
    closed.forEach((one) => (one.open = false));
    watch();
  });
}

const search = document.querySelector("#columns input");
function filter() {
  const columns = [...document.querySelectorAll("#columns article")], wanted = search.value.trim().toLowerCase();
  columns.forEach((one) => (one.hidden = !one.querySelector("h3").textContent.toLowerCase().includes(wanted)));
  document.getElementById("unmatched").hidden = columns.some((one) => !one.hidden);
}
search?.addEventListener("input", filter);
// A finding's link must reach its chart even where the search hides that.
document.getElementById("findings")?.addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#']");
  if (link && document.querySelector(link.hash).hidden) {
    search.value = "";
    filter();
  }
});

// A page that is a file holds Plotly, compressed. One that is served has loaded it already.
async function unpackPlotly(text) {
  const packed = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new ReadableStream({ start: (source) => (source.enqueue(packed), source.close()) });
  const code = await new Response(stream.pipeThrough(new DecompressionStream("gzip"))).text();
  const src = URL.createObjectURL(new Blob([code], { type: "text/javascript;charset=utf-8" }));
  document.head.append(Object.assign(document.createElement("script"), { src, onload: start }));
}
if (window.Plotly) start();
else unpackPlotly(document.getElementById("plotly").textContent);
