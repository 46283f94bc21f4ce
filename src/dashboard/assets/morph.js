// Makes an element match a fresh copy of itself, without taking away what the user is doing with it.

/**
 * What activating an element would do. If a refresh changes this, the element is no longer the one that the user
 * focused, even if it is the same node.
 * @param {Element} element
 * @returns {string}
 */
function meaningOf(element) {
  if (element instanceof HTMLButtonElement) return `${element.form?.getAttribute("action")} ${element.textContent}`;
  return element.getAttribute("href") ?? "";
}

/**
 * Keeps the focus on an element that still does the same. Otherwise the focus moves to the nearest container that
 * remains, where Enter does nothing and Tab goes on from the same place.
 * @param {HTMLElement} focused
 * @returns {() => void} Call this after the change.
 */
function rememberFocus(focused) {
  const meaning = meaningOf(focused);
  /** @type {string[]} */
  const containers = [];
  for (let parent = focused.parentElement; parent; parent = parent.parentElement) {
    if (parent.id) containers.push(parent.id);
  }
  return () => {
    const same = focused.isConnected ? focused : document.getElementById(focused.id);
    if (same && meaningOf(same) === meaning) return same.focus({ preventScroll: true });
    const container = containers.map((id) => document.getElementById(id)).find(Boolean);
    container?.setAttribute("tabindex", "-1");
    container?.focus({ preventScroll: true });
  };
}

/**
 * Fields that the user may have typed in are marked `data-keep`, and are left alone.
 * @param {HTMLElement} shown
 * @param {HTMLElement} fresh
 */
export function morph(shown, fresh) {
  const focused = document.activeElement;
  const restoreFocus = focused instanceof HTMLElement && shown.contains(focused) ? rememberFocus(focused) : null;
  Idiomorph.morph(shown, fresh, {
    callbacks: {
      beforeNodeMorphed: (node) => !(node instanceof Element && node.hasAttribute("data-keep")),
      beforeAttributeUpdated: (name) => name !== "open" && name !== "tabindex",
    },
  });
  restoreFocus?.();
}
