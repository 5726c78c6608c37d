// The one way that this page makes elements.

/** A string among `children` becomes a text node, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
