// Building and updating elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

/** An element. Attributes and children that are false, null or undefined are left out. */
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Give `parent` these children, touching only what differs, so that focus and selection survive a poll. */
export function update(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(node);
    else if (!present.isEqualNode(node)) reshape(present, node);
  });
}

/** A click on a button inside `root` calls the handler that its `data-action` names, with its `dataset`. */
export function onAction(root, handlers) {
  root.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]");
    if (button) handlers[button.dataset.action]?.({ ...button.dataset });
  });
}

/** Tell a screen reader. */
export function announce(text) {
  byId("announcer").replaceChildren(text);
}

const isGiven = (value) => value !== false && value != null;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(isGiven)
    .map((child) => (child instanceof Node ? child : new Text(child)));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

/** A button is never reused for another action or row, or it could change its meaning while it has the focus. */
const identity = (node) => (node.dataset?.action ? JSON.stringify(node.dataset) : node.nodeName);

function reshape(present, wanted) {
  if (present instanceof Text || identity(present) !== identity(wanted)) return present.replaceWith(wanted);
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
  update(present, [...wanted.childNodes]);
}
