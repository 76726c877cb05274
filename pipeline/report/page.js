// Draws the charts of charts.py with Plotly, each when it first comes near the screen.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in a label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const brief = (text) => plain([...text].length > 18 ? [...text].slice(0, 17).join("") + "…" : text);
const time = (ms) => new Date(ms).toISOString().slice(0, 19);
const byDay = data.length >= 864e5;

function overTime(chart, marks, layout) {
  const colours = css("colours").split(" "), half = data.length / 2, x = data.starts.map(time);
  const [first, last] = [Math.min(...data.starts), Math.max(...data.starts)];
  const steps = Math.ceil((last - first + 1) / data.length / 5);
  Object.assign(layout.xaxis, {
    type: "date", range: [time(first - half), time(last + half)], tick0: time(first), dtick: steps * data.length,
    tickformat: byDay ? "%-d %b" : "%H:%M", hoverformat: byDay ? "%a %-d %b %Y" : "%H:%M",
  });
  layout.shapes = marks.map(([from, to]) => ({
    type: "rect", yref: "paper", y0: 0, y1: 1, x0: time(data.starts[from] - half), x1: time(data.starts[to] + half),
    fillcolor: css("mark"), opacity: 0.14, line: { width: 0 }, layer: "below",
  }));
  if (chart.type === "band" || chart.free) layout.yaxis.rangemode = "normal";
  if (chart.series.every(([, y]) => y.every((value) => !value))) layout.yaxis.range = [0, 1];
  if (chart.type === "stack") Object.assign(layout, { barmode: "stack", showlegend: true });
  if (chart.type === "band") layout.showlegend = false;
  const traces = chart.series.map(([name, y], at) => {
    const colour = colours[chart.type === "band" ? 0 : at % colours.length], own = { name: brief(name), x, y };
    if (chart.type === "bars" || chart.type === "stack") return { ...own, type: "bar", marker: { color: colour } };
    if (chart.type === "band" && at !== 1) {
      return { ...own, mode: "lines", line: { width: 0, color: colour }, fill: at ? "tonexty" : "none", fillcolor: colour + "30" };
    }
    return { ...own, mode: "lines+markers", cliponaxis: false, line: { width: 2, color: colour }, marker: { size: x.length > 45 ? 2 : 5 } };
  });
  return chart.type === "band" ? [traces[0], traces[2], traces[1]] : traces;
}

function distribution(chart, layout) {
  const count = chart.series[0][1].length, places = [...Array(count).keys()];
  const x = chart.x ? places : places.map((at) => chart.from + (at + 0.5) * chart.step);
  Object.assign(layout, { showlegend: true, bargap: chart.x ? 0.3 : 0.12 });
  if (chart.x) {
    Object.assign(layout.xaxis, { tickvals: places, ticktext: chart.x.map(brief), range: [-0.5 - (count < 2), count - 0.5 + (count < 2)] });
  }
  return chart.series.map(([name, y], at) => ({
    name, x, y, type: "bar", marker: { color: at < chart.series.length - 1 ? css("usual") : css("colours").split(" ")[0] },
  }));
}

function draw(article) {
  const { charts, marks } = data.cards[article.id.slice(1)];
  article.querySelectorAll("figure").forEach((figure, at) => {
    const chart = charts[at], axis = { fixedrange: true, automargin: true, zeroline: false };
    const layout = {
      margin: { l: 8, r: 10, t: 10, b: 8 }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { family: "system-ui, sans-serif", size: 11, color: css("soft") }, dragmode: false,
      xaxis: { ...axis, showgrid: false, linecolor: css("line") },
      yaxis: { ...axis, gridcolor: css("line"), ticksuffix: chart.unit, rangemode: "tozero", nticks: 5, ticklabelstandoff: 4 },
      showlegend: chart.series.length > 1 || Boolean(chart.legend),
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
      hovermode: "x unified", hoverlabel: { bgcolor: css("card"), bordercolor: css("line"), font: { color: css("text") } },
    };
    const traces = ["histogram", "shares"].includes(chart.type) ? distribution(chart, layout) : overTime(chart, marks, layout);
    Plotly.react(figure, traces, layout, { displayModeBar: false, responsive: true });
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
  const watch = () => articles.forEach((article) => watcher.observe(article));
  watch();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", watch);
  addEventListener("beforeprint", () => articles.forEach(draw));
}

document.querySelector("input")?.addEventListener("input", ({ target }) => {
  for (const article of document.querySelectorAll("#columns article")) {
    article.hidden = !article.querySelector("h3").textContent.toLowerCase().includes(target.value.toLowerCase());
  }
});

const packed = Uint8Array.from(atob(document.getElementById("plotly").textContent), (letter) => letter.charCodeAt(0));
new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text().then((code) => {
  const src = URL.createObjectURL(new Blob([code], { type: "text/javascript;charset=utf-8" }));
  document.head.append(Object.assign(document.createElement("script"), { src, onload: start }));
});
