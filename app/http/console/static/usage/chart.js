// A stacked bar for each day. Its labels are HTML, so that they keep their size when the plot is stretched.

import { html, svg } from "../dom.js";
import { whole } from "../widgets.js";

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

/** Each of `series` is `{name, values}`, with a value for each of `days`. */
export function barChart(days, series) {
  const totals = days.map((_, day) => series.reduce((total, { values }) => total + values[day], 0));
  const top = roundedUp(Math.max(...totals));
  const ticks = [top, top / 2, 0];
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${days.length} 1`, preserveAspectRatio: "none" },
    ticks.map((tick) => svg("line", { x2: days.length, y1: tick / top, y2: tick / top })),
    days.map((day, index) => bar(day, index, series, top)),
  );
  return html(
    "div",
    { class: "chart muted", role: "img", "aria-label": "A bar for each day. The tables below have the figures." },
    html(
      "div",
      { class: "ticks" },
      ticks.map((tick) => html("span", {}, COMPACT.format(tick))),
    ),
    plot,
    html(
      "div",
      { class: "days" },
      [days[0], days.at(-1)].map((day) => html("span", {}, dayName(day))),
    ),
  );
}

function bar(day, index, series, top) {
  let y = 1;
  return series.map(({ name, values }, rank) => {
    const height = values[index] / top;
    const shape = { x: index + 0.15, y: (y -= height), width: 0.7, height, "data-series": rank };
    return height > 0 && svg("rect", shape, svg("title", {}, `${dayName(day)}, ${name}: ${whole(values[index])}`));
  });
}

/** The next round number whose half is round too. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return power * (power < 10 ? [2, 4, 6, 8, 10] : [1, 2, 3, 4, 5, 6, 8, 10]).find((step) => step * power >= value);
}

const dayName = (day) => DAY.format(new Date(day));
