// The conveniences that need a script: copying text, closing a notice, and ignoring a double click.

/**
 * The relay applies a repeated form once. This covers a second click that lands on another button, because a
 * refresh has put Resume where Pause was.
 */
const DOUBLE_CLICK_MS = 1500;

let submittedAt = -Infinity;

/**
 * Without access to the clipboard, as over plain HTTP, the text is selected for the user to copy.
 * @param {HTMLElement} source
 * @returns {Promise<string>} What happened.
 */
async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent ?? "");
    return "Copied.";
  } catch {
    source.closest("details")?.setAttribute("open", "");
    getSelection()?.selectAllChildren(source);
    return "The command is selected. Copy it with your keyboard.";
  }
}

document.addEventListener("submit", (event) => {
  if (!(event.target instanceof HTMLFormElement) || !event.target.elements.namedItem("nonce")) return;
  if (event.timeStamp - submittedAt < DOUBLE_CLICK_MS) event.preventDefault();
  else submittedAt = event.timeStamp;
});

document.addEventListener("click", async (event) => {
  const { target } = event;
  if (!(target instanceof HTMLElement)) return;
  // Over a fast link, the second click of a double click lands on the next page, whose forms are new.
  if (event.detail > 1 && target.closest("a, button")) return event.preventDefault();
  if (target.id === "close-notice") document.getElementById("notice")?.remove();
  const source = document.getElementById(target.dataset.copy ?? "");
  const status = document.getElementById("copy-status");
  if (source && status) status.textContent = await copy(source);
});

// After an action, the focus is on what it changed. A screen reader then reads the notice as its description.
addEventListener("load", () => {
  const address = new URL(location.href);
  if (!address.searchParams.has("notice")) return;
  document.querySelector(":target:not(#notice)")?.setAttribute("aria-describedby", "notice");
  address.searchParams.delete("notice");
  history.replaceState(null, "", address);
});
