// Creates and updates DOM elements. Strings always become text nodes, and are never parsed as HTML.

const SVG_TAGS = new Set(["svg", "circle", "path", "text", "title"]);

/**
 * Creates an element, as in hyperscript. The attribute `key` identifies the element across
 * updates, and attributes that start with `on` are event listeners.
 */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || name.startsWith("on")) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Sets the children of `element`. Only nodes that differ are changed, which preserves the focus. */
export function updateChildren(element, ...children) {
  const focusedElement = document.activeElement;
  patchChildren(element, [...h("div", {}, children).childNodes]);
  if (focusedElement !== document.activeElement && focusedElement.isConnected) {
    focusedElement.focus({ preventScroll: true });
  }
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function patchChildren(parent, newNodes) {
  const oldNodesByKey = new Map();
  const unkeyedOldNodes = [];
  for (const node of parent.childNodes) {
    if (node.key === undefined) unkeyedOldNodes.push(node);
    else oldNodesByKey.set(node.key, node);
  }
  const nodes = newNodes.map((newNode) => {
    const oldNode = newNode.key === undefined ? unkeyedOldNodes.shift() : oldNodesByKey.get(newNode.key);
    return oldNode?.nodeName === newNode.nodeName ? patchNode(oldNode, newNode) : newNode;
  });
  const retainedNodes = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!retainedNodes.has(node)) node.remove();
  let cursor = parent.firstChild;
  for (const node of nodes) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function patchNode(oldNode, newNode) {
  if (oldNode.nodeType === Node.TEXT_NODE) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return oldNode;
  }
  // A card is not updated while its text is selected, so that the text can be copied.
  if (oldNode.matches(".card, .tile") && intersectsSelection(oldNode)) return oldNode;
  for (const name of oldNode.getAttributeNames()) {
    // The user, not the view, controls the `open` attribute of a <details>.
    if (name !== "open" && !newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  oldNode.onclick = newNode.onclick;
  patchChildren(oldNode, [...newNode.childNodes]);
  return oldNode;
}

function intersectsSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(element);
}
