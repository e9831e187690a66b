// Builds and updates the page. Strings only ever become text nodes and attribute values, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>} Props */

const HANDLERS = ["onclick", "oninput", "onsubmit"];
const SVG_TAGS = new Set(["svg", "path", "line", "circle"]);

// Characters that would hide in, or reorder, the text around them.
const INVISIBLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

/**
 * @param {string} selector A tag, and any classes after dots.
 * @param {Props} props
 * @param {Child[]} children
 * @returns {Element}
 */
export function h(selector, props = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const name of classes) if (name) element.classList.add(name);
  for (const [name, value] of Object.entries(props)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) {
    if (child instanceof Node) element.append(child);
    else if (child != null && child !== false) element.append(spellInvisible(String(child)));
  }
  return element;
}

/** @param {string} text */
function spellInvisible(text) {
  return text.replace(INVISIBLE, (character) => `\\u{${character.charCodeAt(0).toString(16)}}`);
}

/**
 * Makes `shown` look like `wanted` with the fewest changes, so that focus, selection and half-typed text
 * outlive a refresh. Elements with different `data-key`s are never mistaken for each other.
 * @param {ChildNode} shown
 * @param {ChildNode} wanted
 */
export function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName || keyOf(shown) !== keyOf(wanted)) {
    shown.replaceWith(wanted);
  } else if (shown instanceof Element && wanted instanceof Element) {
    for (const name of shown.getAttributeNames()) if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
    for (const { name, value } of wanted.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    for (const name of HANDLERS) Reflect.set(shown, name, Reflect.get(wanted, name));
    patchChildren(shown, [...wanted.childNodes]);
  } else if (shown.nodeValue !== wanted.nodeValue) {
    shown.nodeValue = wanted.nodeValue;
  }
}

/**
 * @param {Element} parent
 * @param {ChildNode[]} wanted
 */
function patchChildren(parent, wanted) {
  const wantedKeys = new Set(wanted.map(keyOf));
  for (const child of [...parent.childNodes]) if (keyOf(child) && !wantedKeys.has(keyOf(child))) child.remove();
  wanted.forEach((child, index) => {
    const shown = parent.childNodes[index];
    if (shown && keyOf(shown) === keyOf(child)) patch(shown, child);
    else parent.insertBefore(child, shown ?? null);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** @param {Node} node */
function keyOf(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/**
 * The fields of the form in which an event happened.
 * @param {Event} event
 * @returns {Record<string, string>}
 */
export function formValues(event) {
  const form = /** @type {HTMLFormElement} */ (event.currentTarget);
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));
}
