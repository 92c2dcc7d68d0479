// Helpers that create HTML and SVG elements. Text is always appended as text, so a name never becomes markup.

export const byId = (id) => document.getElementById(id);

// Set an element's attributes, and return the element.
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  element.append(...children);
  return element;
}

// A small square of a colour, for a legend.
export function swatch(colour) {
  const element = html("span", { className: "swatch" });
  element.style.background = colour;
  return element;
}
