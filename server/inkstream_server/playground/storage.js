// What outlives a reload. It belongs to this tab, and goes when the tab is closed.

const keyOf = (name) => `${location.pathname} ${name}`;

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)));
  } catch {
    return null; // the browser is set to let sites store nothing
  }
}

/** Stores what `read` returns whenever the page is left. A phone may drop it once it is hidden. */
export function remember(name, read) {
  const store = () => sessionStorage.setItem(keyOf(name), JSON.stringify(read()));
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store);
}
