// Prompts for the cluster's token, and keeps it in session storage, which lasts until the tab closes.

const STORAGE_KEY = "farro-token";
const dialog = document.getElementById("token");
const input = dialog.querySelector("input");
const errorMessage = dialog.querySelector(".error");
const pendingResolvers = [];

export const getStoredToken = () => sessionStorage.getItem(STORAGE_KEY);

/** Resolves when a token is entered. All rejected requests share one dialog. */
export function promptForToken() {
  if (!pendingResolvers.length) {
    errorMessage.textContent = getStoredToken() ? "The cluster rejected that token." : "";
    dialog.showModal();
  }
  return new Promise((resolve) => pendingResolvers.push(resolve));
}

dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = input.value.trim();
  // fetch throws on an invalid header value, which would be reported as an unreachable silo.
  if (!/^[!-~]+$/.test(token)) {
    errorMessage.textContent = "A token has only ASCII letters, digits and punctuation.";
    return;
  }
  sessionStorage.setItem(STORAGE_KEY, token);
  input.value = "";
  dialog.close();
  for (const resolve of pendingResolvers.splice(0)) resolve();
});

// Nothing works without a token, so the dialog reopens if Escape closes it.
dialog.addEventListener("close", () => {
  if (pendingResolvers.length && !dialog.open) dialog.showModal();
});
