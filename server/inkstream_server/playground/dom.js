// The one way that these pages find elements, and the one way that they make them.

export const $ = (id) => document.getElementById(id);

/** A string among `children` becomes a text node, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function button(label, onclick) {
  return Object.assign(element("button", "quiet", label), { type: "button", onclick });
}
