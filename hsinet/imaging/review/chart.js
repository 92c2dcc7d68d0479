// The chart of a scan's mean spectra.

import { byId, html, svg, swatch } from "./elements.js";

const BOX = { left: 52, right: 346, top: 8, bottom: 194 };
const MOST_IN_LEGEND = 12;
const UNITS = { reflectance: "Reflectance", relative: "Signal (relative)", colour: "Colour value (0 to 1)" };

export function drawChart({ wavelengths, spectra, quantity }) {
  const known = spectra.flatMap((spectrum) => spectrum.values).filter((value) => value !== null);
  byId("chart").style.opacity = known.length ? 1 : 0.3;
  const x = axis(wavelengths, BOX.left, BOX.right);
  const y = axis(known.length ? known : [0, 1], BOX.bottom, BOX.top);
  const centred = { "text-anchor": "middle" };
  // The SVG path of one spectrum, with a gap at each missing value.
  const trace = (values) =>
    values
      .map((value, band) => {
        if (value === null) return "";
        const point = `${x.at(wavelengths[band])} ${y.at(value)}`;
        const startsLine = band === 0 || values[band - 1] === null;
        return startsLine ? `M${point}h0` : `L${point}`;
      })
      .join("");
  byId("chart").replaceChildren(
    ...y.ticks.flatMap((tick) => [
      svg("line", { x1: BOX.left, x2: BOX.right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: BOX.left - 5, y: y.at(tick) + 4, "text-anchor": "end" }, tick),
    ]),
    ...x.ticks.map((tick) => svg("text", { x: x.at(tick), y: BOX.bottom + 15, ...centred }, tick)),
    svg("text", { x: (BOX.left + BOX.right) / 2, y: BOX.bottom + 31, ...centred }, "Wavelength (nm)"),
    svg("text", { transform: `translate(10 ${BOX.bottom / 2}) rotate(-90)`, ...centred }, UNITS[quantity]),
    ...spectra.map(({ values, colour }) => svg("path", { d: trace(values), stroke: colour })),
  );
  byId("legend").replaceChildren(
    ...(spectra.length > MOST_IN_LEGEND ? [] : spectra).map(({ name, colour, values }) =>
      html("span", {}, swatch(colour), values.some((value) => value !== null) ? name : `${name} (no spectrum)`),
    ),
  );
}

// A linear axis that covers `values`: its round `ticks`, and `at`, which maps a value to a position from `from` to `to`.
function axis(values, from, to) {
  const [least, most] = values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
  const margin = (most - least || Math.abs(most) || 1) * 0.04;
  const [low, high] = [least - margin, most + margin];
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (factor * power) <= 6);
  const ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) ticks.push(Number((n * step).toPrecision(10)));
  return { ticks, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}
