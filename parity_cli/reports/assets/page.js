// What the widgets share. Evidence reaches the page only as text nodes, never as markup.

/** A widget's kind -> the function that draws it into an element, from its data. */
const widgets = {};

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null && child !== ""));
  return made;
}

/** A name as nodes that wrap after its dots and slashes. */
function breakable(name) {
  return name.split(/(?<=[./])/).flatMap((part) => [part, element("wbr")]);
}

/** Strict JSON spells what is not finite as a string. */
function toNumber(value) {
  return { nan: NaN, inf: Infinity, "-inf": -Infinity }[value] ?? value;
}

function formatNumber(value, digits = 3) {
  if (typeof value !== "number") return value ?? "–";
  const short = Number(value.toPrecision(digits));
  const size = Math.abs(short);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

function formatCount(count) {
  return count.toLocaleString("en");
}

/** A closed case's widgets wait until it is opened: they have no width before. */
function drawVisibleWidgets() {
  for (const host of document.querySelectorAll("[data-widget]")) {
    if (host.closest("details:not([open])")) continue;
    const draw = widgets[host.dataset.widget];
    delete host.dataset.widget;
    draw(host, JSON.parse(host.querySelector("script").textContent));
  }
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  target?.closest(".case")?.setAttribute("open", "");
  drawVisibleWidgets();
  target?.scrollIntoView();
}

document.addEventListener("DOMContentLoaded", () => reveal(location.hash));
document.addEventListener("toggle", drawVisibleWidgets, true);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) reveal(link.hash);
});
