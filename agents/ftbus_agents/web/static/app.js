// Keeps the page up to date. The server draws every page; this script asks for the current one
// again and again, and patches in what differs, so that focus, scroll and selection stay.
//
// It holds no connection open, since a browser allows only six to a host, for all its tabs.
"use strict";

const POLL_MS = 300;
const HIDDEN_POLL_MS = 10000;
const TIMEOUT_MS = 4000;

const root = document.documentElement;
const byId = (id) => document.getElementById(id);

let etag = null; // of the page that is shown
let timer = null;
let request = null; // aborts the request under way
let lastHeard = new Date();
let onShown = null; // runs once, when the page that was asked for has arrived

// --- The token. localStorage, unlike a cookie, is kept apart for each port.

function takeTokenFromAddress() {
  const given = location.hash.match(/^#token=(.+)/);
  if (given) localStorage.setItem("token", given[1]);
  if (given || location.pathname === "/login") {
    const page = location.pathname === "/login" ? "/" : location.pathname + location.search;
    history.replaceState(null, "", page);
  }
}

function authorization() {
  const token = localStorage.getItem("token");
  return /^[!-~]+$/.test(token ?? "") ? { Authorization: `Bearer ${token}` } : {};
}

// --- Patching

function keyOf(node) {
  return node.nodeType === Node.ELEMENT_NODE ? node.id || node.dataset.key || null : null;
}

function isInUse(node) {
  return node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A child is paired with the old one of the same key, or else with the next of the same tag.
function patchChildren(parent, freshParent) {
  const kindOf = (node) => `${node.nodeName} ${keyOf(node)}`;
  const unused = new Map([...parent.childNodes].map((node) => [kindOf(node), []]));
  for (const node of parent.childNodes) unused.get(kindOf(node)).push(node);
  const wanted = [...freshParent.childNodes].map((fresh) => {
    const old = unused.get(kindOf(fresh))?.shift();
    if (old) patch(old, fresh);
    return old ?? fresh;
  });
  for (const nodes of unused.values()) nodes.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node would take its focus and selection, so then the others move round it.
    if (node === next || (node.parentNode === parent && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// --- Following the server

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const mine = (request = new AbortController());
  timer = setTimeout(() => mine.abort(), TIMEOUT_MS);
  try {
    const response = await fetch(location.pathname + location.search, {
      headers: { ...authorization(), ...(etag && { "If-None-Match": etag }) },
      signal: mine.signal,
    });
    if (response.status !== 304) await show(response);
    lastHeard = new Date();
    setLost(false);
  } catch {
    if (mine === request) setLost(true);
  }
  if (mine !== request) return;
  clearTimeout(timer);
  if (byId("sign-in")?.hidden === false) return;
  timer = setTimeout(refresh, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
}

async function show(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const app = page.getElementById("app");
  if (!app) throw new Error("this is no page of ours, but perhaps a proxy's error");
  if (onShown) byId("main").replaceChildren();
  patch(byId("app"), app);
  document.title = page.title;
  etag = response.headers.get("ETag");
  onShown?.();
  onShown = null;
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    byId("refused").hidden = !localStorage.getItem("token");
    byId("token").focus();
  }
}

function setLost(isLost) {
  const banner = byId("server-lost");
  if (banner.hidden !== isLost) return;
  const since = lastHeard.toLocaleTimeString();
  banner.textContent = `No answer from ftbus web since ${since}. All of this may be stale.`;
  banner.hidden = !isLost;
  root.classList.toggle("stale", isLost);
}

// --- Going from page to page

function load(scroll, focusedId) {
  etag = null;
  onShown = () => {
    byId("find").value = new URLSearchParams(location.search).get("find") ?? "";
    (byId(focusedId) ?? byId("main")).focus({ preventScroll: true });
    scrollTo(0, scroll);
  };
  refresh();
}

function go(url) {
  history.replaceState({ scroll: scrollY }, "");
  history.pushState(null, "", url);
  load(0, document.activeElement.id);
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code); // also where there is no clipboard, as without TLS
  await navigator.clipboard?.writeText(code.textContent);
  if (navigator.clipboard) button.animate({ opacity: [0.2, 1] }, 500);
}

function switchTheme() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
}

addEventListener("click", (event) => {
  const target = event.target.closest("a[href], button");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  if (target.id === "theme") switchTheme();
  else if (target.matches(".copy")) copy(target);
  else if (target.origin === location.origin) {
    event.preventDefault();
    if (target.matches(".skip")) byId("main").focus();
    else go(target.href);
  }
});

addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.id === "sign-in") {
    localStorage.setItem("token", byId("token").value.trim());
    load(0);
  } else {
    const filled = [...new FormData(event.target)].filter(([, value]) => value);
    go(`${event.target.action}?${new URLSearchParams(filled)}`);
  }
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  (byId("filter") ?? byId("find")).select();
});

addEventListener("popstate", () => {
  takeTokenFromAddress();
  load(history.state?.scroll ?? 0);
});
addEventListener("storage", refresh); // another tab has been given the token
addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("DOMContentLoaded", refresh);

history.scrollRestoration = "manual";
if (localStorage.getItem("theme")) root.dataset.theme = localStorage.getItem("theme");
takeTokenFromAddress();
